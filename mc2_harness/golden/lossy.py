"""Sums over ranks whose traffic is cut to 8 bits: each term is quantised, and then their sum is."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mc2_harness.tensors.formats import INT8, Format

TILE = 128
# A kernel's term may lie a few roundings beyond the true one, and the scale itself is rounded.
_HEADROOM = 1 + 2**-6


def int8_scale(peaks: Tensor, number_format: Format) -> Tensor:
    """For each column, a step under which nothing up to its peak clips."""
    steps = (peaks * _HEADROOM).clamp(max=number_format.largest) / INT8.largest + number_format.smallest
    return number_format.round(steps.masked_fill(peaks == 0, 1))


def to_int8(values: Tensor) -> Tensor:
    return values.round().clamp(-INT8.largest - 1, INT8.largest).to(torch.int8)


def int8_variance(values: Tensor, steps: Tensor) -> Tensor:
    """What is left of a value that overflowed, or that a given step cannot reach, is the largest code."""
    excess = (values.abs() - INT8.largest * steps).clamp_(min=0)
    return excess.square_().add_(steps.square() / 12)


def to_fp8(values: Tensor, element: Format) -> tuple[Tensor, Tensor]:
    """Each tile of a row stretched over the format's range, and the factors that did it."""
    tiles = _tiles(values)
    peaks = tiles.abs().amax(-1, keepdim=True)
    factors = (element.largest / peaks).clamp(max=torch.finfo(torch.float32).max)
    return (tiles * factors).to(element.stored), factors


def fp8_variance(values: Tensor, element: Format) -> Tensor:
    tiles = _tiles(values)
    least_step = tiles.abs().amax(-1, keepdim=True) * (element.smallest / element.largest)
    variance = (tiles * element.unit_roundoff).square_().div_(3).add_(least_step.square_() / 12)
    return variance.flatten(-2)[..., : values.shape[-1]]


def _tiles(values: Tensor) -> Tensor:
    padded = F.pad(values, (0, -values.shape[-1] % TILE))
    return torch.unflatten(padded, -1, (padded.shape[-1] // TILE, TILE))
