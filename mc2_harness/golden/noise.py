"""How far a correct kernel may be from the truth: the model of rounding, element by element."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from mc2_harness.golden.values import Value
from mc2_harness.tensors.formats import FP32, Format

ACCUMULATOR_ROUNDOFF = FP32.unit_roundoff
_LEAST_UNIT = 1e-100
# Within so many noise units of a format's largest number, a value may overflow.
_OVERFLOW_UNITS = 6


class Noise(NamedTuple):
    """The layers of a computed Value."""

    variance: Tensor
    """The square of one noise unit, which allows for the least lucky order of summation."""
    typical: Tensor
    """The squared error of a plain implementation that sums in rank order."""
    high: Tensor
    """The largest partial sum that some order forms; where it overflows, so may the result."""
    low: Tensor

    @property
    def unit(self) -> Tensor:
        """Above 0 even where an element must be exact, so that errors can be divided by it."""
        return self.variance.sqrt().clamp_(min=_LEAST_UNIT)


def start(x: Value, variance: Tensor) -> Value:
    """Gives a freshly computed value its first noise."""
    variance = variance.expand_as(x.data)
    return replace(x, layers=Noise(variance, variance, x.data.clamp(min=0), x.data.clamp(max=0)))


def lifted(x: Value, with_noise: bool = True) -> Value:
    """A copy of an input as a computed value that has no error yet."""
    if not x.is_copy:
        return x
    exact = replace(x, data=x.data.double())
    return start(exact, exact.data.new_zeros(())) if with_noise else exact


def passed_on(x: Value) -> Tensor:
    """The variance that x brings to a later step: infinite where a correct kernel may have overflowed."""
    noise = Noise(*x.layers)
    reach = torch.maximum(noise.high, -noise.low).add_(noise.variance.sqrt(), alpha=_OVERFLOW_UNITS)
    return (
        noise.variance.masked_fill(reach > x.format.largest, torch.inf)
        if x.format.bits > 8
        else noise.variance
    )


def widened(x: Value, variance: Tensor, typical_share: float = 1) -> Value:
    """x after a step whose own error has this variance."""
    noise = Noise(*x.layers)
    return replace(
        x,
        layers=noise._replace(
            variance=noise.variance + variance, typical=noise.typical.add(variance, alpha=typical_share)
        ),
    )


def rounding_variance(magnitude: Tensor, number_format: Format) -> Tensor:
    return magnitude.square().mul_(number_format.unit_roundoff**2 / 3).add_(number_format.smallest**2 / 12)


def rounded(x: Value, out: Format) -> Value:
    """x as stored in `out`. The truth keeps the value and gains the noise."""
    if not x.layers:
        return replace(x, format=out)
    noise = Noise(*x.layers)
    error = (out.round(x.data) if out.bits <= 8 else x.data.to(out.host)).double().sub_(x.data)
    layers = noise._replace(
        variance=rounding_variance(x.data, out).add_(noise.variance),
        typical=error.square_().add_(noise.typical),
    )
    return replace(x, format=out, layers=layers)


def drift(total: Tensor, depth: int) -> Tensor:
    """What an fp32 accumulator loses when all its roundings lean one way, as they do on constant data."""
    return total.abs().mul_(ACCUMULATOR_ROUNDOFF * depth / 8)


def summed(terms: Value) -> Value:
    """The sum over the first axis, made in the terms' format in any order."""
    total = terms.data.sum(0, dtype=terms.data.dtype)
    if not terms.layers:
        return replace(terms, data=total)
    noise = Noise(*(layer.sum(0) for layer in terms.layers))
    largest_partial_sum = terms.data.abs().sum(0).add_(total.abs()).div_(2)
    any_order = rounding_variance(largest_partial_sum, terms.format).mul_(len(terms.data) - 1)

    stored = terms.data.to(terms.format.host)
    in_rank_order = torch.zeros_like(stored[0])
    for term in stored:
        in_rank_order += term
    error = in_rank_order.double().sub_(stored.sum(0, dtype=torch.float64))

    # The ranks' drifts may all lean the same way, so they do not add in quadrature.
    common_drift = drift(total, terms.depth).square_().mul_(1 - 1 / len(terms.data))
    layers = noise._replace(
        variance=any_order.add_(noise.variance), typical=error.square_().add_(noise.typical)
    )
    return widened(replace(terms, data=total, layers=layers), common_drift)
