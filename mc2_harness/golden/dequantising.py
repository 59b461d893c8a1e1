"""Quantised operands as the truth multiplies them: in float64, a piece or a view at a time."""

from collections.abc import Iterator
from math import lcm

import torch
from torch import Tensor

from mc2_harness.golden.values import Value
from mc2_harness.golden.views import EVERYTHING, Selection, View
from mc2_harness.tensors.specs import row_pieces, spread, with_factors


def dequantised(
    operand: Tensor, scale: Value, offset: Value | None = None, view: View = EVERYTHING
) -> Tensor:
    """The view of (operand + offset) * scale."""
    # Columns can be selected before they are scaled, but projected only afterwards.
    if isinstance(view, Selection):
        return _scaled(operand, 0, scale, offset, view)
    return torch.cat([view(piece) for piece in dequantised_rows(operand, scale, offset)], dim=-2)


def dequantised_rows(operand: Tensor, scale: Value, offset: Value | None = None) -> Iterator[Tensor]:
    start = 0
    for piece in row_pieces(operand, lcm(*(_height(each) or 1 for each in (scale, offset) if each))):
        yield _scaled(piece, start, scale, offset, EVERYTHING)
        start += piece.shape[-2]


def _scaled(rows: Tensor, start: int, scale: Value, offset: Value | None, view: Selection) -> Tensor:
    """`start` is where the rows lie in their operand: at the beginning of a block."""
    values = view(rows)
    values = values.clone() if values is rows else values
    for step, factor in ((Tensor.add_, offset), (Tensor.mul_, scale)):
        if factor is None:
            continue
        height, breadth = factor.block or (0, 0)
        blocks, width = torch.atleast_2d(factor.data), rows.shape[-1]
        if height:
            blocks = blocks[..., start // height : -(-(start + rows.shape[-2]) // height), :]
        if view is not EVERYTHING:
            blocks, breadth = (
                view(spread(blocks, (0, breadth), (0, width)).expand(*blocks.shape[:-1], width)),
                1,
            )
        for part, factors in with_factors(values, blocks.double(), (height, breadth)):
            step(part, factors)
    return values


def _height(factor: Value) -> int:
    return factor.block[0] if factor.block else 0
