"""`edges` data: every code, both ends of each format, zeros, scales of either sign, and NaN."""

from collections.abc import Iterator, Mapping
from math import floor, log2, prod

import numpy as np
import torch
from torch import Tensor

from mc2_harness.tensors.exponents import (
    BINADES_BELOW,
    LEAST_NORMAL,
    OFFSET_BINADES,
    Plan,
    Span,
    plan_exponents,
    span_of,
)
from mc2_harness.tensors.formats import E5M2, E8M0, HIF8, MX_BLOCK, Format
from mc2_harness.tensors.products import Factor, Headroom, Product, Side, other_inputs, products_of
from mc2_harness.tensors.random_inputs import Seeds
from mc2_harness.tensors.specs import Role, TensorSpec

# So many lines leave enough ordinary ones beside a special one.
_LEAST_LINES = 4
# Times the largest or the smallest scale, such a bias is still a normal fp32 number.
_BESIDE_A_SCALE = Span(-30, 24)
_ODD_LINE_SHARE = 1 / 6
_SMALL_LINE_BINADES = 16
_ZERO_SHARE = 1 / 32
_LEAST_K_FOR_SUBNORMALS = 16
# An element that is NaN says nothing of the arithmetic, so at most this share of a result may be.
NAN_SHARE = 0.25
_WITH_INFINITY = (E5M2, HIF8)
_BELOW_TWO = 2 - 2**-20

_Drawn = dict[Factor, Tensor]


def edge_values(
    specs: Mapping[str, TensorSpec], seeds: Seeds, headroom: Headroom
) -> Iterator[tuple[TensorSpec, Tensor]]:
    """Each drawn input, before it is rounded to its format."""
    products = products_of(specs, headroom.products)
    plans = [plan_exponents(each, headroom, seeds.shared(f"exponents {each.name}")) for each in products]
    drawn: _Drawn = {}
    for product, plan in zip(products, plans, strict=True):
        for side in product.sides:
            drawn |= _side_values(side, product, plan, seeds, headroom)
    for spec in other_inputs(specs, products):
        drawn[Factor(spec, is_left=True)] = _other_values(spec, plans, seeds, headroom)
    if headroom.carries_nan:
        _place_nans(drawn, seeds, headroom)
    return ((factor.spec, factor.logical(values)) for factor, values in drawn.items())


def _side_values(side: Side, product: Product, plan: Plan, seeds: Seeds, headroom: Headroom) -> _Drawn:
    operand, stream = side.operand, seeds.of(side.operand.spec)
    if operand.spec.format.is_float:
        values = _floats(operand, plan, stream, vary_lines=not side.is_quantised)
        values *= _chance(values.shape, stream) >= _ZERO_SHARE  # keeps the sign, so -0 occurs
        _add_subnormals(values, operand, plan, stream)
    else:
        values = _integers(operand, stream, headroom)
    _zero_a_line_and_a_block(values, seeds.shared(f"zeros {operand.spec.name}"))
    drawn = {operand: values}
    if scale := side.scale:
        stream = seeds.of(scale.spec)
        drawn[scale] = _floats(scale, plan, stream, vary_lines=True)
        if scale.spec.format is E8M0:
            drawn[scale].abs_()
        elif _lines(drawn[scale]) >= 2 * _LEAST_LINES:
            drawn[scale].view(-1)[stream.integers(drawn[scale].numel())] = 0
    if offset := side.offset:
        stream, top = seeds.of(offset.spec), span_of(operand.spec.format).high
        exponents = np.where(
            stream.random(offset.shape) < _ODD_LINE_SHARE,
            stream.integers(span_of(offset.spec.format).low, top, offset.shape),
            stream.integers(top - 2, top + OFFSET_BINADES, offset.shape, endpoint=True),
        )
        drawn[offset] = _mantissas(offset.shape, stream) * _powers(exponents)
    return drawn


def _chance(shape: tuple[int, ...], stream: np.random.Generator) -> Tensor:
    return torch.from_numpy(stream.random(prod(shape), np.float32)).view(shape)


def _powers(exponents: np.typing.ArrayLike) -> Tensor:
    return torch.as_tensor(np.exp2(exponents, dtype=np.float64)).float()


def _mantissas(shape: tuple[int, ...], stream: np.random.Generator) -> Tensor:
    """Of either sign, and from 2**-BINADES_BELOW up to 2. The highest binade has the most."""
    least = 2.0**-BINADES_BELOW
    magnitudes = _chance(shape, stream).mul_(_BELOW_TWO - least).add_(least)
    return magnitudes.copysign_(_chance(shape, stream).sub_(0.5))


def _lines(values: Tensor) -> int:
    return values.shape[:-1].numel() if values.numel() else 0


def _floats(factor: Factor, plan: Plan, stream: np.random.Generator, vary_lines: bool) -> Tensor:
    *lines, entries = factor.shape
    by_channel = plan.by_channel[factor]
    exponents = by_channel[np.arange(entries) * factor.k_step % len(by_channel)]
    values = _mantissas(factor.shape, stream).mul_(_powers(exponents))
    if vary_lines and prod(lines) >= _LEAST_LINES:
        spare = plan.spare if factor.spec.role is Role.SCALE else 0
        gains = stream.integers(-_SMALL_LINE_BINADES - spare, spare, (*lines, 1), endpoint=True)
        values *= _powers(gains * (stream.random(gains.shape) < _ODD_LINE_SHARE))
    if factor.spec.format is E8M0:
        return values
    return values.mul_(values.abs() >= LEAST_NORMAL)


def _add_subnormals(values: Tensor, operand: Factor, plan: Plan, stream: np.random.Generator) -> None:
    """Those of bf16 and fp32, where flushing them changes no product: the other side is not large there."""
    if operand.spec.format.smallest >= LEAST_NORMAL or values.shape[-1] < _LEAST_K_FOR_SUBNORMALS:
        return
    exponents = np.resize(plan.by_channel[operand], values.shape[-1])
    chosen = (_chance(values.shape, stream) < _ZERO_SHARE) & torch.from_numpy(exponents >= 0)
    values[chosen] = _mantissas((int(chosen.sum()),), stream) * (LEAST_NORMAL / 2)


def _integers(operand: Factor, stream: np.random.Generator, headroom: Headroom) -> Tensor:
    """Every code. A line of the lowest meets a line of the lowest, and gives the largest possible sum."""
    number_format = operand.spec.format
    high = int(number_format.largest) // (1 if number_format.bits <= 8 else 2 * headroom.ranks)
    codes = stream.integers(-high - 1, high, operand.shape, f"int{max(number_format.bits, 8)}", endpoint=True)
    values = torch.from_numpy(codes)
    if _lines(values) >= 2 * _LEAST_LINES:
        lowest, highest = stream.choice(_lines(values), 2, replace=False)
        values.flatten(0, -2)[lowest], values.flatten(0, -2)[highest] = -high - 1, high
    return values


def _zero_a_line_and_a_block(values: Tensor, stream: np.random.Generator) -> None:
    """In the same place on every rank, so that sums over the ranks are zero too."""
    lines, depth = _lines(values), values.shape[-1]
    line, first_line, block = stream.random(3)
    if lines >= _LEAST_LINES:
        matrix = values.flatten(0, -2)
        matrix[int(line * lines)] = 0
        # A block of 32 has one MX scale, and one of 128 has one per-block scale.
        width = next((size for size in (4 * MX_BLOCK, MX_BLOCK) if depth >= 3 * size), 0)
        start = width and int(block * (depth // width)) * width
        matrix[int(first_line * lines) :][: lines // 2, start : start + width] = 0


def _other_values(spec: TensorSpec, plans: list[Plan], seeds: Seeds, headroom: Headroom) -> Tensor:
    """Mostly as large as what they are added to. Some are zero, tiny, or as large as the result allows."""
    shape, stream, span = Factor(spec, is_left=True).shape, seeds.of(spec), span_of(spec.format)
    if spec.role is not Role.ADDEND or not plans:
        usual, low, high = 0, -_SMALL_LINE_BINADES, 0
    else:
        usual, low, high = _addend_exponents(spec.format, plans, headroom)
    odd = stream.random(shape) < _ODD_LINE_SHARE * (prod(shape) >= _LEAST_LINES)
    exponents = np.where(odd, stream.integers(min(low, high), high, shape, endpoint=True), usual)
    values = _mantissas(shape, stream).mul_(_powers(exponents.clip(*span)))
    if spec.format is E8M0:
        return values.abs_()
    if prod(shape) >= _LEAST_LINES:
        values *= _chance(shape, stream) >= _ZERO_SHARE
    # Only without addends does a zero row of the operands reach the communication as zeros.
    return values.zero_() if spec.role is Role.ADDEND and seeds.shared("addends").random() < 0.2 else values


def _addend_exponents(number_format: Format, plans: list[Plan], headroom: Headroom) -> tuple[int, int, int]:
    """The usual one, the lowest and the highest. A bias may be added before the scales or after them."""
    plan = min(plans, key=lambda each: each.sum_level + each.scale_level)
    room = floor(log2(headroom.largest / headroom.ranks)) - 3
    before_scales = room - plan.scale_level - plan.spare - 2
    if not number_format.is_float:
        # The int32 sum needs the other half of the range.
        usual, high = plan.sum_level, min(before_scales, number_format.bits - 3)
    else:
        usual = plan.sum_level + min(plan.scale_level, 0)
        high = min(room, before_scales, _BESIDE_A_SCALE.high) if plan.scale_level else room
    span = Span(span_of(number_format).low, high)
    if any(each.has_opposite_scales for each in plans) and number_format.is_float:
        span = span.within(_BESIDE_A_SCALE)
    usual = min(floor(usual), span.high)
    return usual, span.low, span.high if headroom.linear else usual


def _place_nans(drawn: _Drawn, seeds: Seeds, headroom: Headroom) -> None:
    """One in each input, on one rank, as far as NAN_SHARE allows. The seed says which comes first."""
    stream = seeds.shared("nan")
    floats = [factor for factor in drawn if factor.spec.format.is_float]
    # Ranks may differ in their shapes, so every rank draws the same numbers before it looks at a shape.
    owners, places = stream.integers(headroom.ranks, size=len(floats)), stream.random((len(floats), 3))
    budget = NAN_SHARE
    for turn in range(len(floats)):
        index = (seeds.case + turn) % len(floats)
        factor, (line, entry, infinite) = floats[index], places[index]
        spec, values = factor.spec, drawn[factor]
        share = _share_made_nan(factor, values, headroom)
        if share > budget or (spec.format.bits == 4):
            continue
        budget -= share
        if seeds.rank == owners[index] or seeds.is_same_on_all_ranks(spec):
            # The last MX scale of a line may be padding.
            entries = max(values.shape[-1] - (spec.format is E8M0), 1)
            as_infinity = spec.format in _WITH_INFINITY and headroom.linear and infinite < 0.5
            special = (torch.inf if infinite < 0.25 else -torch.inf) if as_infinity else torch.nan
            values.flatten(0, -2)[int(line * _lines(values)), int(entry * entries)] = special


def _share_made_nan(factor: Factor, values: Tensor, headroom: Headroom) -> float:
    if not values.numel():
        return 1
    if not headroom.linear:
        return 1 / _lines(values) if factor.is_left else 1
    if factor.spec.role is Role.ADDEND:
        return 1 / values.numel()
    # A batch or an expert may have most of the rows, and a scale's last block may be short.
    return 1 / max(values.shape[-2] - (factor.spec.role is Role.SCALE), 1)
