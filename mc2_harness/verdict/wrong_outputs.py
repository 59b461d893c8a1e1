"""Where an output is wrong, as the record keeps it."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from mc2_harness.op_interface.views import Selection
from mc2_harness.results.record import Element, WrongOutput
from mc2_harness.verdict.looks import Look

_WORST_ELEMENTS = 5
_MAP_ROWS, _MAP_COLUMNS = 16, 32


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(prod(tensor.shape[:-1]), tensor.shape[-1])


def columns_in_view(look: Look, name: str) -> Tensor:
    """The place in the whole output of each column that a comparison holds."""
    truth = look.truth[name]
    if truth.is_copy or not isinstance(look.view, Selection):
        return torch.arange(look.comparisons[name].expected.shape[-1])
    return look.view.columns(truth.shape[-1])


def wrong_outputs(looks: Sequence[Look], rank: int) -> Iterator[WrongOutput]:
    """Each wrong output once, from the first call that shows it."""
    for name in looks[0].truth:
        failed = (look for look in looks if name in look.comparisons and look.comparisons[name].failed)
        if look := next(failed, None):
            yield _describe(look, name, rank)


def _describe(look: Look, name: str, rank: int) -> WrongOutput:
    comparison, shape, columns = look.comparisons[name], look.truth[name].shape, columns_in_view(look, name)
    actual, expected = comparison.actual.double(), comparison.expected.double()
    wrong = actual.isfinite() & (actual != expected) if comparison.wrong is None else comparison.wrong
    errors = (actual - expected).abs() / (1 if comparison.unit is None else comparison.unit)
    ranking = errors.nan_to_num(torch.inf, torch.inf).masked_fill(~wrong, -1).flatten()
    worst = []
    for position in ranking.topk(min(_WORST_ELEMENTS, int(wrong.sum()))).indices.tolist():
        index = tuple(map(int, np.unravel_index(position, wrong.shape)))
        place = [*index[:-1], int(columns[index[-1]])]
        worst.append(Element(index=place, expected=float(expected[index]), actual=float(actual[index])))
    return WrongOutput(
        rank=rank,
        output=name,
        shape=list(shape),
        wrong_elements=int(wrong.sum()),
        worst=worst,
        error_map=_error_map(as_matrix(wrong), columns, max(shape[-1], int(columns.max()) + 1)),
    )


def _error_map(wrong: Tensor, columns: Tensor, width: int) -> list[str]:
    height, across = min(len(wrong), _MAP_ROWS), min(width, _MAP_COLUMNS)
    tiles = (torch.arange(len(wrong)) * height // len(wrong))[:, None] * across + columns * across // width
    wrong_count, seen = (
        torch.bincount(each, minlength=height * across) for each in (tiles[wrong], tiles.flatten())
    )
    digits = (wrong_count * 9 / seen.clamp(min=1)).ceil().int().view(height, across)
    return ["".join(map(str, row)) for row in digits.tolist()]
