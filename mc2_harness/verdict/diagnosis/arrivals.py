"""An output with a row for each pair that arrives. Each row is recognised among all ranks' tokens."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mc2_harness.verdict.call_checks import CallCheck
from mc2_harness.verdict.diagnosis.inquiry import Finding, Inquiry
from mc2_harness.verdict.thresholds import ELEMENT_UNITS

# Rows are compared by so many random sums. Two tokens are about 1.4 times their length apart.
_SUMS = 24
_SAME_TOKEN = 0.1
_ROWS_AT_ONCE = 1024


class _Token(NamedTuple):
    rank: int
    number: int
    calls_ago: int = 0

    def __str__(self) -> str:
        return f"token {self.number} of rank {self.rank}"


def name_expert(expert: int) -> str:
    return f"expert {expert}" if expert >= 0 else "a shared expert"


def name_earlier(calls_ago: int) -> str:
    return "the previous call" if calls_ago == 1 else f"{calls_ago} calls ago"


def cause(inquiry: Inquiry, earlier: Sequence[CallCheck]) -> Finding | None:
    """A row that is merely damaged has other causes."""
    known, prints = _all_tokens(inquiry, [inquiry.checked, *earlier[::-1]])
    arrivals = _arrivals(inquiry, inquiry.checked)
    wanted = [_Token(rank, number) for rank, number, _ in arrivals]
    found: list[_Token | None] = list(wanted)
    rows = inquiry.wrong.flatten(1).any(1).nonzero().flatten()
    for row, place in zip(rows.tolist(), _nearest(_prints(inquiry.actual[rows]), prints), strict=True):
        found[row] = None if place is None else known[place]
    strangers = [(row, token) for row, token in enumerate(found) if token and token != wanted[row]]
    if not strangers:
        return _silent_rank(inquiry, wanted, rows.tolist())
    for row, token in strangers:
        if token.calls_ago:
            return "stale", (
                f"{name_expert(arrivals[row][2])} got {token} from {name_earlier(token.calls_ago)}, "
                f"in place of {wanted[row]}"
            )
    return "routing", _mistake(wanted, found, [expert for *_, expert in arrivals], strangers[0][0])


def value_of_another_row(inquiry: Inquiry) -> Finding | None:
    """Of a later output with one value for each arrival, such as a scale: all are there, in other rows."""
    arrivals, actual, expected = _arrivals(inquiry, inquiry.checked), inquiry.actual, inquiry.expected
    if not inquiry.wrong.any() or actual.shape != (len(arrivals),):
        return None
    if ((actual.sort().values - expected.sort().values).abs() > ELEMENT_UNITS * inquiry.unit.max()).any():
        return None
    rank, number, expert = arrivals[int(inquiry.wrong.nonzero()[0])]
    return "scale", f"{_Token(rank, number)} reached {name_expert(expert)} with another row's {inquiry.name}"


def _silent_rank(inquiry: Inquiry, wanted: Sequence[_Token], wrong_rows: list[int]) -> Finding | None:
    if not wrong_rows or inquiry.actual[wrong_rows].any():
        return None
    rank = wanted[wrong_rows[0]].rank
    is_all = wrong_rows == [row for row, token in enumerate(wanted) if token.rank == rank]
    return ("missing-rank", f"every token of rank {rank} arrives as zeros") if is_all else None


def _mistake(
    wanted: Sequence[_Token], found: Sequence[_Token | None], experts: Sequence[int], row: int
) -> str:
    """`row` is the first that holds another token."""
    present = Counter(filter(None, found))
    missing, extra = Counter(wanted) - present, present - Counter(wanted)
    token, expert = found[row], name_expert(experts[row])
    chosen = set(zip(wanted, experts, strict=True))
    if wanted[row] in missing and list(found[row : row + 2]) == list(wanted[row + 1 : row + 3]):
        return f"a pair is lost: {wanted[row]} never reached {expert}, and the later rows moved up"
    if token in extra and (token, experts[row]) in chosen:
        return f"a pair is doubled: {expert} got {token} twice"
    for held, due, host in zip(found, wanted, experts, strict=True):
        if held and (held, host) not in chosen:
            return f"{held} went to {name_expert(host)}, which it did not choose, in place of {due}"
    if wanted[row] in missing:
        return f"a pair is lost: {wanted[row]} never reached {expert}"
    return f"the rows of {expert} are out of order: row {row} holds {token}, in place of {wanted[row]}"


def _arrivals(inquiry: Inquiry, checked: CallCheck) -> Sequence[Sequence[int]]:
    pairs = inquiry.case.in_round(checked.call.routing_round).operator.pairs(inquiry.group.rank)
    return (pairs and pairs.arrivals) or []


def _all_tokens(inquiry: Inquiry, call_checks: Sequence[CallCheck]) -> tuple[list[_Token], Tensor]:
    """Every row that any rank should have got in these calls, the latest of which comes first."""
    own = [
        [rank, number, calls_ago, sums]
        for calls_ago, checked in enumerate(call_checks)
        for (rank, number, _), sums in zip(
            _arrivals(inquiry, checked), _prints(checked.truth[inquiry.name].data).tolist(), strict=True
        )
    ]
    rows = [row for of_rank in inquiry.group.share(own) for row in of_rank]
    return [_Token(*row[:3]) for row in rows], torch.tensor([row[3] for row in rows]).view(-1, _SUMS)


def _prints(rows: Tensor) -> Tensor:
    matrix = rows.flatten(1).double().nan_to_num(0, 0, 0)
    return matrix @ torch.from_numpy(np.random.default_rng(0).standard_normal((matrix.shape[1], _SUMS)))


def _nearest(prints: Tensor, known: Tensor) -> list[int | None]:
    places: list[int | None] = []
    for piece in prints.split(_ROWS_AT_ONCE) if len(prints) else ():
        distances, nearest = torch.cdist(piece, known.double()).min(1)
        is_same = distances < _SAME_TOKEN * piece.norm(dim=1)
        places += [
            place if same else None for place, same in zip(nearest.tolist(), is_same.tolist(), strict=True)
        ]
    return places
