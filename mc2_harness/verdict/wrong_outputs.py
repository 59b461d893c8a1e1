"""Where an output is wrong, as the record keeps it."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from mc2_harness.golden.views import Selection
from mc2_harness.results.record import Element, WrongOutput
from mc2_harness.verdict.call_checks import CallCheck

_WORST_ELEMENTS = 5
_MAP_ROWS, _MAP_COLUMNS = 16, 32


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(prod(tensor.shape[:-1]), tensor.shape[-1])


def columns_in_view(checked: CallCheck, name: str) -> Tensor:
    """The place in the whole output of each column that a comparison holds."""
    truth = checked.truth[name]
    if truth.is_copy or not isinstance(checked.view, Selection):
        return torch.arange(checked.comparisons[name].expected.shape[-1])
    return checked.view.columns(truth.shape[-1])


def rows_in_output(checked: CallCheck, name: str) -> Tensor:
    """The place in the whole output of each row of a comparison's matrix. Masked rows are not compared."""
    part, leading = checked.truth[name].part, checked.comparisons[name].expected.shape[:-1]
    if not (part and leading):
        return torch.arange(prod(leading))
    inner = prod(leading[1:])
    return (part.rows[:, None] * inner + torch.arange(inner)).flatten()


def wrong_outputs(call_checks: Sequence[CallCheck], rank: int) -> Iterator[WrongOutput]:
    """Each wrong output once, from the first call that shows it."""
    for name in call_checks[0].truth:
        failed = (
            checked
            for checked in call_checks
            if name in checked.comparisons and checked.comparisons[name].failed
        )
        if checked := next(failed, None):
            yield _describe(checked, name, rank)


def _describe(checked: CallCheck, name: str, rank: int) -> WrongOutput:
    comparison, shape, columns = (
        checked.comparisons[name],
        checked.truth[name].shape,
        columns_in_view(checked, name),
    )
    actual, expected = comparison.actual.double(), comparison.expected.double()
    wrong = actual.isfinite() & (actual != expected) if comparison.wrong is None else comparison.wrong
    errors = (actual - expected).abs() / (1 if comparison.unit is None else comparison.unit)
    ranking = errors.nan_to_num(torch.inf, torch.inf).masked_fill(~wrong, -1).flatten()
    worst = []
    for position in ranking.topk(min(_WORST_ELEMENTS, int(wrong.sum()))).indices.tolist():
        index = tuple(map(int, np.unravel_index(position, wrong.shape)))
        place = [*index[:-1], int(columns[index[-1]])]
        if part := checked.truth[name].part:
            place[0] = int(part.rows[index[0]])
        worst.append(Element(index=place, expected=float(expected[index]), actual=float(actual[index])))
    return WrongOutput(
        rank=rank,
        output=name,
        shape=list(shape),
        wrong_elements=int(wrong.sum()),
        worst=worst,
        error_map=_error_map(as_matrix(wrong), columns, max(shape[-1], int(columns.max()) + 1)),
        compared_rows=len(as_matrix(wrong)) if checked.truth[name].part else None,
    )


def _error_map(wrong: Tensor, columns: Tensor, width: int) -> list[str]:
    height, across = min(len(wrong), _MAP_ROWS), min(width, _MAP_COLUMNS)
    tiles = (torch.arange(len(wrong)) * height // len(wrong))[:, None] * across + columns * across // width
    wrong_count, seen = (
        torch.bincount(each, minlength=height * across) for each in (tiles[wrong], tiles.flatten())
    )
    digits = (wrong_count * 9 / seen.clamp(min=1)).ceil().int().view(height, across)
    return ["".join(map(str, row)) for row in digits.tolist()]
