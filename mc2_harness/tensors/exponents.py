"""The powers of two that give `edges` data the whole range of each format, and still a finite result.

Where one side of a product is huge, the other side is tiny at the same k. Every k therefore adds about as
much as any other, and a kernel that mishandles either end of a format changes every element of the result.
"""

from dataclasses import dataclass
from math import floor, lcm, log2
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mc2_harness.tensors.formats import E8M0, FP16, FP32, Format
from mc2_harness.tensors.products import Factor, Headroom, Product, Side
from mc2_harness.tensors.specs import Role

Exponents = NDArray[np.int64]

# A drawn value is +-[1, 2) times its power of two, or up to so many binades below that.
BINADES_BELOW = 2
# Offsets reach 2**this times the largest code of their operand.
OFFSET_BINADES = 3
# Matmul units flush fp32's and bf16's subnormals, so no result depends on them.
LEAST_NORMAL = 2.0**-126
# A kernel may multiply an fp32 sum by either scale first, so scales leave room for that sum.
_SCALE_BINADES = 90
# Where the two sides differ in range, the wider one goes this far past the narrower one.
_OVERSHOOT = 8
# The share of the k at each end of the range.
_AT_EACH_END = 0.08
# Covers the mantissas of two operands and two scales.
_MANTISSA_BINADES = 5
_WIDEST_GAIN = 48
_MODERATE_BINADES = 14


class Span(NamedTuple):
    low: int
    high: int

    def within(self, other: "Span") -> "Span":
        return Span(max(self.low, other.low), min(self.high, other.high))


# Squares and exponentials of the results stay finite.
_NONLINEAR_LEVEL = -4


@dataclass(frozen=True)
class Plan:
    by_channel: dict[Factor, Exponents]
    """For each k of the first side. A factor that is absent keeps its format's own size."""
    sum_level: float
    """The exponent of a typical sum, before its scales."""
    scale_level: int
    """The exponent of all the scales together."""
    spare: int
    """How many binades a line of a scale may rise."""
    has_opposite_scales: bool = False
    """Whether one scale is huge where the other is tiny."""


def span_of(number_format: Format) -> Span:
    if not number_format.is_float:
        return Span(0, number_format.bits - 2)
    least = number_format.smallest
    if least < LEAST_NORMAL and number_format is not E8M0:
        least = LEAST_NORMAL * 2 ** (BINADES_BELOW + 1)
    return Span(floor(log2(least)), floor(log2(number_format.largest)))


def plan_exponents(product: Product, headroom: Headroom, stream: np.random.Generator) -> Plan:
    """`stream` must be the same on every rank."""
    channels, sides = product.channels, product.sides
    by_channel: dict[Factor, Exponents] = {}
    spans = {side.operand: _operand_span(side, product, headroom) for side in sides}
    if len(sides) == 2 and all(side.operand.spec.format.is_float for side in sides):
        level = sum(min(spans.values(), key=lambda span: span.high - span.low))
        by_channel |= _opposite(spans, level, _positions(channels, stream))
        carriers = {}
    else:
        # Beside an integer, a 16-bit operand can offset the other side's scale.
        carriers = {
            side.operand: spans[side.operand].within(Span(-_SCALE_BINADES, _SCALE_BINADES))
            for side in sides
            if len(sides) == 2 and side.operand.spec.format.is_float and not side.is_quantised
        }
        level = sum(span.high for operand, span in spans.items() if operand not in carriers)
        for operand, span in spans.items():
            if operand.spec.format.is_float and operand not in carriers:
                by_channel[operand] = _between(span, _positions(channels, stream))
    carriers |= {side.scale: _scale_span(side, headroom) for side in sides if side.scale}
    sum_level = level + log2(product.depth) / 2
    if not carriers:
        return Plan(by_channel, sum_level, 0, 0)

    # Even a row and a column that hold only extreme codes must give a finite sum.
    room = floor(log2(min(headroom.largest, FP16.largest) / (product.depth * headroom.ranks)))
    target = room - _MANTISSA_BINADES
    scale_level = (target if headroom.linear else min(target, _NONLINEAR_LEVEL)) - level
    if len(carriers) == 2:
        step = min(lcm(*(factor.k_step for factor in carriers)) or channels, channels)
        positions = _positions(-(-channels // step), stream).repeat(step)[:channels]
        by_channel |= _opposite(carriers, scale_level, positions)
        return Plan(by_channel, sum_level, scale_level, 0, has_opposite_scales=True)
    scale_level = min(scale_level, *(span.high for span in carriers.values()))
    by_channel |= {factor: np.full(channels, scale_level // len(carriers)) for factor in carriers}
    spare = min(floor(log2(headroom.largest / FP16.largest)), _WIDEST_GAIN) if headroom.linear else 0
    spare = min(spare, *(span.high - scale_level for span in carriers.values()))
    return Plan(by_channel, sum_level, scale_level, max(spare, 0))


def _operand_span(side: Side, product: Product, headroom: Headroom) -> Span:
    spec = side.operand.spec
    span = span_of(spec.format)
    if side.is_quantised or not spec.format.is_float:
        return span
    if len(product.sides) == 2:
        return span if headroom.linear else Span(span.low, min(span.high, _NONLINEAR_LEVEL - span.low))
    if spec.role is Role.DATA and headroom.linear:
        # Any number of rows may be summed, with random signs.
        sums = headroom.ranks * max(side.operand.shape[-2], 1) ** 0.5
        return Span(span.low, min(span.high, floor(log2(headroom.largest / sums)) - 2))
    # Nothing offsets this operand, so it stays near the size that it has in a model.
    high = 2 if side.operand.is_left else floor(-log2(product.depth) / 2)
    return span.within(Span(high - _MODERATE_BINADES, high))


def _scale_span(side: Side, headroom: Headroom) -> Span:
    assert side.scale is not None
    spec = side.scale.spec
    span = span_of(spec.format)
    if spec.applies_to:
        # A kernel may dequantise the operand first: into the scale's format, or into fp32 for MX.
        largest = span_of(side.operand.spec.format).high + 1 + (OFFSET_BINADES + 1 if side.offset else 0)
        span = Span(span.low, span_of(FP32 if spec.format is E8M0 else spec.format).high - largest - 1)
    return span if spec.format is E8M0 else span.within(Span(-_SCALE_BINADES, _SCALE_BINADES))


def _positions(count: int, stream: np.random.Generator) -> NDArray[np.float64]:
    """Evenly spread from 0 to 1 in a random order, with more of them at the two ends."""
    even = (stream.permutation(count) + stream.random()) / count
    return ((even - _AT_EACH_END) / (1 - 2 * _AT_EACH_END)).clip(0, 1)


def _between(span: Span, positions: NDArray[np.float64]) -> Exponents:
    return np.rint(span.low + positions * (span.high - span.low)).astype(np.int64)


def _opposite(
    spans: dict[Factor, Span], level: int, positions: NDArray[np.float64]
) -> dict[Factor, Exponents]:
    """Exponents that cover both spans. At each position they add up to `level`, or to less."""
    first, second = spans.values()
    mirrored = Span(level - second.high, level - second.low)
    shared = first.within(mirrored)
    both = Span(min(first.low, mirrored.low), max(first.high, mirrored.high))
    wanted = _between(both.within(Span(shared.low - _OVERSHOOT, shared.high + _OVERSHOOT)), positions)
    on_second = (level - wanted).clip(*second)
    return dict(zip(spans, (np.minimum(wanted.clip(*first), level - on_second), on_second), strict=True))
