"""Faults that put right values in wrong places."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from mc2_harness.golden.truth import Truth
from mc2_harness.golden.values import Value
from mc2_harness.golden.views import Projection
from mc2_harness.results.wording import name_numbers, name_ranks
from mc2_harness.tensors.alterations import ROWS, altered
from mc2_harness.tensors.formats import FP32
from mc2_harness.tensors.specs import TensorSpec
from mc2_harness.verdict.diagnosis.inquiry import ENOUGH_ELEMENTS, Finding, Hypothesis, Inquiry
from mc2_harness.verdict.thresholds import ELEMENT_UNITS
from mc2_harness.verdict.wrong_outputs import as_matrix


def moved_rows(inquiry: Inquiry) -> Finding | None:
    """Looks for each wrong row among the right rows of all ranks. It needs an exact call."""
    right_rows = inquiry.group.share(_keys(inquiry.expected))
    origins = _origins(inquiry)
    wrong = as_matrix(inquiry.wrong).any(1).nonzero().flatten().tolist()
    if int(inquiry.wrong.sum()) < ENOUGH_ELEMENTS:
        return inquiry.agree(None)
    keys = _keys(inquiry.actual)
    held = [keys[row] for row in wrong]
    own = {key: row for row, key in enumerate(right_rows[inquiry.group.rank])}
    if all(key in own for key in held):
        is_shuffled = sorted(held) == sorted(right_rows[inquiry.group.rank][row] for row in wrong)
        sources = [own[key] for key in held]
        return inquiry.agree(_within_rank(inquiry.name, wrong, sources, origins, is_shuffled))
    owners = {key: rank for rank, rows in enumerate(right_rows) for key in rows}
    if not all(key in owners for key in held):
        return inquiry.agree(None)
    others = {owners[key] for key in held if key not in own}
    sentence = f"{inquiry.name} on rank {inquiry.group.rank} holds rows that belong to {name_ranks(others)}"
    return inquiry.agree(("rank-order", sentence))


def output_of_another_rank(inquiry: Inquiry) -> Finding | None:
    """For outputs that are never exact, so that their rows cannot be looked up."""
    shapes = inquiry.group.share(inquiry.expected.shape)
    if inquiry.checked.is_exact(inquiry.name) or any(each != shapes[0] for each in shapes):
        return None
    own = Value(torch.stack([inquiry.expected, inquiry.unit])[None], FP32)
    by_rank = enumerate(Truth(inquiry.group).all_gather(own).data)
    owners = [
        rank
        for rank, (truth, unit) in by_rank
        if inquiry.explains(truth, ELEMENT_UNITS * unit, inquiry.finite)
    ]
    sentence = (
        f"{inquiry.name} on rank {inquiry.group.rank} is the result that belongs to {name_ranks(owners)}"
    )
    return inquiry.agree(("rank-order", sentence) if owners else None)


def moved_elements(inquiry: Inquiry) -> Finding | None:
    held, due = (values[inquiry.wrong].sort().values for values in (inquiry.actual, inquiry.expected))
    # Among a few values, a change of sign alone can leave the counts as they were.
    is_shuffled = len(due.unique()) >= ENOUGH_ELEMENTS and torch.equal(held, due)
    sentence = f"{inquiry.name} holds the right values in the wrong places"
    return inquiry.agree(("layout", sentence) if is_shuffled else None)


def exchanged_inputs(inquiry: Inquiry) -> Finding | None:
    """For operators that mix the ranks' rows after moving them, so that no right row survives."""
    shapes = inquiry.group.share([spec.shape for spec in inquiry.specs.values() if spec.role in ROWS])
    if any(each != shapes[0] for each in shapes) or inquiry.group.size == 1:
        return None
    return inquiry.first_reproducing(_exchanges(inquiry))


def _exchanges(inquiry: Inquiry) -> Iterator[Hypothesis]:
    rank, size = inquiry.group.rank, inquiry.group.size
    sources: list[tuple[Finding, int]] = [
        (("rank-order", "each rank's input is in the position of the rank before it"), (rank + 1) % size),
        (("rank-order", "each rank's input is in the position of the rank after it"), (rank - 1) % size),
        (("rank-order", "the ranks' inputs are taken in reverse order"), size - 1 - rank),
    ]
    for finding, source in sources:

        def from_source(values: Tensor, spec: TensorSpec, source: int = source) -> Tensor:
            return Truth(inquiry.group).all_gather(Value(values[None], spec.format)).data[source]

        yield finding, altered(inquiry.specs, inquiry.inputs, ROWS, from_source)


def _keys(values: Tensor) -> list[float]:
    keys: list[float] = Projection()(as_matrix(values))[:, 0].tolist()
    return keys


def _origins(inquiry: Inquiry) -> list[int]:
    """The rank that each row comes from. A summed row comes from the rank that would reduce it in a ring."""
    feeds = torch.stack([as_matrix(term).any(1) for term in inquiry.rank_terms])
    rows = feeds.shape[1]
    if bool((feeds.sum(0) > 1).any()):
        return [row * inquiry.group.size // rows for row in range(rows)]
    origins: list[int] = feeds.int().argmax(0).tolist()
    return origins


def _within_rank(
    name: str, rows: Sequence[int], sources: Sequence[int], origins: Sequence[int], is_shuffled: bool
) -> Finding:
    """Row rows[i] holds what belongs in row sources[i]."""
    crossings = [
        (row, source) for row, source in zip(rows, sources, strict=True) if origins[row] != origins[source]
    ]
    moves = len(list(groupby(source - row for row, source in zip(rows, sources, strict=True))))
    moves_in_blocks = bool(crossings) and moves <= len(list(groupby(origins)))
    row, source = crossings[0] if crossings else (rows[0], sources[0])
    example = f"row {row} of {name} holds row {source}"
    if is_shuffled:
        if moves_in_blocks:
            return "rank-order", f"the ranks' blocks are out of order: {example}, from rank {origins[source]}"
        return "layout", f"the rows are right but out of order: {example}"
    if moves_in_blocks and len(crossings) == len(rows) >= origins.count(origins[row]):
        return (
            "duplicated-rank",
            f"rank {origins[source]}'s rows replace rank {origins[row]}'s: {example}",
        )
    if 2 * len(rows) > len(origins):
        return "layout", f"most rows are taken from the wrong place: {example}"
    return "region", f"all is right except {name_numbers('row', rows)}: {example}"
