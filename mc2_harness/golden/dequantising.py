"""Quantised operands as the truth multiplies them: in float64, a piece or a view at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mc2_harness.golden.values import Value
from mc2_harness.golden.views import EVERYTHING, Selection, View
from mc2_harness.tensors.specs import row_pieces, spread


def dequantised(
    operand: Tensor, scale: Value, offset: Value | None = None, view: View = EVERYTHING
) -> Tensor:
    """The view of (operand + offset) * scale."""
    return torch.cat(list(dequantised_rows(operand, scale, offset, view)), dim=-2)


def dequantised_rows(
    operand: Tensor, scale: Value, offset: Value | None = None, view: View = EVERYTHING
) -> Iterator[Tensor]:
    # Columns can be selected before they are scaled, but projected only afterwards.
    selects = isinstance(view, Selection) and view is not EVERYTHING
    before, after = (view, EVERYTHING) if selects else (EVERYTHING, view)
    start = 0
    for piece in [operand] if selects else row_pieces(operand):
        rows = torch.arange(start, start := start + piece.shape[-2])
        values = before(piece)
        if offset:
            values = values + _per_element(offset, rows, piece.shape[-1], before)
        yield after(values * _per_element(scale, rows, piece.shape[-1], before))


def _per_element(factor: Value, rows: Tensor, width: int, view: View) -> Tensor:
    """A scale or an offset on some consecutive rows of its operand, up to broadcasting."""
    height, breadth = factor.block or (0, 0)
    blocks = torch.atleast_2d(factor.data)
    if height:
        needed, rows = (rows // height).unique_consecutive(return_inverse=True)
        blocks = blocks[..., needed, :]
    viewed = view(spread(blocks, (0, breadth), (0, width)).expand(*blocks.shape[:-1], width))
    return viewed[..., rows, :] if height > 1 else viewed
