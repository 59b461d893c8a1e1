"""Screens every element of a large output against the cascade, to find the columns worth their truth."""

import torch
from torch import Tensor

from mc2_harness.golden.noise import Noise
from mc2_harness.golden.values import Value
from mc2_harness.golden.views import Selection
from mc2_harness.tensors.specs import row_pieces
from mc2_harness.verdict.thresholds import SCREEN_UNITS

_ROWS_FOR_A_MEAN = 256


def suspect_columns(actual: Tensor, cascade: Value, truth: Value, sample: Selection) -> list[int]:
    """`truth` covers the sample, where the noise unit is known.

    Elsewhere the unit is estimated in two ways: in proportion to the cascade's largest partial sum, and in
    proportion to the column's mean of those. Each factor is the least that the sample shows, so the estimate
    errs towards more suspects.
    """
    if not actual.numel():
        return []
    actual, unit = actual.flatten(0, -2), Noise(*truth.layers).unit.flatten(0, -2).float()
    cascade = cascade.map(lambda tensor: tensor.flatten(0, -2))
    columns = sample.columns(actual.shape[-1])
    every_few_rows = slice(None, None, len(actual) // _ROWS_FOR_A_MEAN + 1)
    column_means = _magnitude(cascade, every_few_rows).nan_to_num_(0, 0, 0).mean(0)
    sampled = _magnitude(cascade.map(lambda tensor: tensor[:, columns]), slice(None))
    per_magnitude = SCREEN_UNITS * _least(unit / sampled).amin().nan_to_num(0, 0)
    per_mean = SCREEN_UNITS * _least(unit / column_means[columns]).amin(1, keepdim=True).nan_to_num(0, 0)

    closest = torch.full_like(column_means, torch.inf)
    start = 0
    for piece in row_pieces(actual):
        rows = slice(start, start := start + len(piece))
        allowed = torch.maximum(_magnitude(cascade, rows).mul_(per_magnitude), per_mean[rows] * column_means)
        distance = (piece.float() - cascade.data[rows]).abs_()
        # A NaN or an infinity on either side ends as a NaN or as minus infinity here.
        closest = torch.minimum(closest, allowed.nan_to_num_(-1, -1).sub_(distance).amin(0))
    return (~(closest >= 0)).nonzero().flatten().tolist()


def _magnitude(cascade: Value, rows: slice) -> Tensor:
    total = cascade.data[rows].float().abs()
    return total.add_(cascade.layers[0][rows]).div_(2) if cascade.layers else total


def _least(ratios: Tensor) -> Tensor:
    return ratios.nan_to_num(torch.inf, torch.inf)
