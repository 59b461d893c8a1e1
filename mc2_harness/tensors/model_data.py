"""Data as a model has it: `normal`, and `outliers` with a few large channels and tokens.

Activations have a deviation of 1, and weights one of 1 / sqrt(K). A quantised operand fills its format, and
its scale brings it back to that size.
"""

from collections.abc import Iterator, Mapping
from math import prod, sqrt

import numpy as np
import torch
from torch import Tensor

from mc2_harness.tensors.products import Factor, Headroom, Product, Side, other_inputs, products_of
from mc2_harness.tensors.random_inputs import Seeds
from mc2_harness.tensors.specs import Role, TensorSpec

_DEVIATIONS_IN_A_FORMAT = 3
_CHANNELS_PER_OUTLIER = 64
_OUTLIER_CHANNEL_GAIN = 16
_OUTLIER_WEIGHT_SHARE = 0.005
_OUTLIER_WEIGHT_GAIN = 6
_LINES_PER_LARGE_ONE = 8
# One rank's result stays below this, before the gain of a large token.
_PEAK_RESULT = 2**8
# Far above fp16's range, and the squares still fit fp32.
_LARGEST_RESULT = 2.0**28
_NONLINEAR_GAIN = 4


def model_values(
    specs: Mapping[str, TensorSpec], seeds: Seeds, headroom: Headroom, outliers: bool
) -> Iterator[tuple[TensorSpec, Tensor]]:
    """Each drawn input in fp32, before it is rounded to its format."""
    products = products_of(specs, headroom.products)
    # int8 communication has one step for each column, which a large row would make too coarse for the others.
    by_columns = any(spec.role is Role.CALIBRATED for spec in specs.values())
    for product in products:
        values = dict(_normal_product(product, seeds))
        if outliers:
            _add_outliers(values, product, seeds)
            _enlarge_lines(values, product, seeds, headroom, by_columns)
        yield from ((factor.spec, factor.logical(drawn)) for factor, drawn in values.items())
    for spec in other_inputs(specs, products):
        drawn = _normal(spec.shape, seeds.of(spec))
        if spec.role is Role.SCALE:
            yield spec, drawn.mul_(0.25).add_(1)
        else:
            # An integer bias is added to the sum before any scale.
            yield spec, drawn if spec.format.is_float or not products else drawn.mul_(_sum_size(products[0]))


def _normal(shape: tuple[int, ...], stream: np.random.Generator) -> Tensor:
    return torch.from_numpy(stream.standard_normal(prod(shape), np.float32)).view(shape)


def _real_size(side: Side, product: Product) -> float:
    return 1 if side.operand.is_left else product.depth**-0.5


def _stored_size(side: Side, product: Product) -> float:
    number_format = side.operand.spec.format
    if side.is_quantised and (not number_format.is_float or any(each.scale for each in product.sides)):
        return number_format.largest / _DEVIATIONS_IN_A_FORMAT
    if not number_format.is_float:
        return sqrt(number_format.largest)
    return 1 if side.is_quantised else _real_size(side, product)


def _sum_size(product: Product) -> float:
    return prod(_stored_size(side, product) for side in product.sides) * sqrt(product.depth)


def _normal_product(product: Product, seeds: Seeds) -> Iterator[tuple[Factor, Tensor]]:
    def shrinkage(side: Side) -> float:
        return _real_size(side, product) / _stored_size(side, product)

    unscaled = prod(shrinkage(side) for side in product.sides if not side.scale)
    for side in product.sides:
        size = _stored_size(side, product)
        yield side.operand, _normal(side.operand.shape, seeds.of(side.operand.spec)).mul_(size)
        if scale := side.scale:
            yield (
                scale,
                _normal(scale.shape, seeds.of(scale.spec)).mul_(0.3).exp_() * (shrinkage(side) * unscaled),
            )
        if offset := side.offset:
            yield offset, _normal(offset.shape, seeds.of(offset.spec)).mul_(size / 4)


def _add_outliers(values: dict[Factor, Tensor], product: Product, seeds: Seeds) -> None:
    """The same channels are large on every rank. Weights have heavy tails."""
    for side in product.sides:
        drawn = values[side.operand]
        if side.operand.is_left:
            order = seeds.shared(f"channels {product.name}").permutation(drawn.shape[-1])
            large = torch.from_numpy(order < -(-len(order) // _CHANNELS_PER_OUTLIER))
            # Quantising puts the large channels at the end of the format, so the others become small.
            drawn *= torch.where(large, _OUTLIER_CHANNEL_GAIN, 1) / (8 if side.is_quantised else 1)
        else:
            chance = seeds.of(side.operand.spec, "tails").random(drawn.shape, np.float32)
            drawn[torch.from_numpy(chance < _OUTLIER_WEIGHT_SHARE)] *= _OUTLIER_WEIGHT_GAIN


def _enlarge_lines(
    values: dict[Factor, Tensor], product: Product, seeds: Seeds, headroom: Headroom, by_columns: bool
) -> None:
    """A few tokens, or else columns, become as large as the result's format allows."""
    sides = product.sides[::-1] if by_columns else product.sides
    free = [side.scale or side.operand for side in sides if side.scale or not side.is_quantised]
    if not free or not free[0].spec.format.is_float:
        return
    gain = min(headroom.largest, _LARGEST_RESULT) / (_PEAK_RESULT * sqrt(headroom.ranks))
    lines = values[free[0]].shape[:-1]
    order = seeds.of(free[0].spec, "large lines").permutation(lines.numel()).reshape(*lines, 1)
    # The first has the whole gain, and the others less and less of it.
    powers = (1 - order * _LINES_PER_LARGE_ONE / max(lines.numel(), 1)).clip(min=0)
    values[free[0]] *= torch.from_numpy((gain if headroom.linear else _NONLINEAR_GAIN) ** powers).float()
