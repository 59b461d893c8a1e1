"""The truth for a kernel whose arithmetic is declared, and so may be less exact than a plain one's."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from mc2_harness.cases.arithmetic import FLUSH, SPLIT_K, TRUNCATE
from mc2_harness.devices.communicators import Group
from mc2_harness.golden import noise
from mc2_harness.golden.dequantising import dequantised
from mc2_harness.golden.noise import ACCUMULATOR_ROUNDOFF, Noise
from mc2_harness.golden.truth import Truth
from mc2_harness.golden.values import Outputs, Value
from mc2_harness.golden.views import View
from mc2_harness.tensors.formats import Format
from mc2_harness.tensors.probe import SHORTEST_SPLIT

# The RMS check allows twice the error of so many parts, which is that of four times as many.
_MOST_SPLITS = 8
# A random walk stays within so many deviations of its end.
_WALK_REACH = 4
# The mean of a rounding's variance, as a share of its bound.
_TYPICAL_SHARE = 0.5
# Matrix cores add at least so many products at once, and cut their sum after each such block.
_SHORTEST_BLOCK = 4
# After a nonlinear step or a second product, noise gives a deviation and no longer a bound.
_DEVIATIONS = 4

_Step = Callable[..., Value]
_Arguments = dict[int | str, Any]


def declared_truth(
    golden: Callable[[Truth], Outputs], words: Collection[str], group: Group, view: View, is_probe: bool
) -> Outputs:
    """Splitting K adds noise. Flushing and truncating err in one direction, so they give a `slack`.

    The slack is found as the variance that those two add, since every step knows how to carry a variance.
    """
    unbiased = golden(_Designed({*words} & {SPLIT_K}, group, view, is_probe))
    if is_probe or not {*words} & {FLUSH, TRUNCATE}:  # Nothing in the probe is flushed or cut.
        return unbiased
    truth = _Designed(words, group, view, is_probe)
    outputs = {}
    for name, biased in golden(truth).items():
        outputs[name] = value = unbiased[name]
        if value.layers:
            plain, designed = Noise(*value.layers), Noise(*biased.layers)
            added = (designed.variance - plain.variance).nan_to_num_(0, 0, 0)
            # The errors of the ranks' terms may all have one sign.
            slack = added.clamp_(min=0).mul_(max(truth.summed_groups)).sqrt_()
            slack *= _DEVIATIONS if value.shares_noise else 1
            layers = plain._replace(high=designed.high, low=designed.low)
            outputs[name] = replace(value, layers=layers, slack=slack)
    return outputs


def _product(step: _Step) -> _Step:
    @wraps(step)
    def designed(truth: "_Designed", /, *places: Any, **keywords: Any) -> Value:
        return truth.product(step, dict([*enumerate(places), *keywords.items()]))

    return designed


def _local(step: _Step) -> _Step:
    @wraps(step)
    def designed(truth: "_Designed", /, *places: Any, **keywords: Any) -> Value:
        arguments: _Arguments = dict([*enumerate(places), *keywords.items()])
        return truth.flushed(_call(step, truth.plain, arguments), step, arguments)

    return designed


def _sum_over_ranks(step: _Step) -> _Step:
    @wraps(step)
    def designed(truth: "_Designed", /, x: Value) -> Value:
        truth.summed_groups.add(truth.group.size)
        terms = truth.flushed(noise.lifted(x)) if x.is_copy and x.format.is_float else x
        return truth.flushed(step(truth.plain, terms))

    return designed


class _Designed(Truth):
    """Each step is taken by the plain truth, and then gains the variance of the designs."""

    def __init__(self, words: Collection[str], group: Group, view: View, is_probe: bool) -> None:
        super().__init__(group, view, is_probe=is_probe)
        self.words = words
        self.summed_groups = {1}
        """The sizes of the groups that were summed over. The copies for EP and TP groups share this set."""

    @property
    def plain(self) -> Truth:
        return Truth(self.group, self._view, is_probe=self._is_probe)

    @property
    def _noiseless(self) -> Truth:
        return Truth(self.group, self._view, with_noise=False)

    matmul = _product(Truth.matmul)
    grouped_matmul = _product(Truth.grouped_matmul)
    quant_matmul = _product(Truth.quant_matmul)
    weight_quant_matmul = _product(Truth.weight_quant_matmul)
    dequantize = _local(Truth.dequantize)
    activation = _local(Truth.activation)
    segment_sum = _local(Truth.segment_sum)
    cast = _local(Truth.cast)
    all_reduce = _sum_over_ranks(Truth.all_reduce)
    reduce_scatter = _sum_over_ranks(Truth.reduce_scatter)

    def add(self, x: Value, addend: Value | None) -> Value:
        if addend is None:
            return x
        total = self.flushed(self.plain.add(x, addend), Truth.add, {0: x, 1: addend})
        if not (x.depth and total.layers):
            return total
        # An accumulator may start from the addend.
        start = (total.data - x.data).abs_()
        return self._accumulated(total, x.depth, start, torch.zeros_like(start))

    def product(self, step: _Step, arguments: _Arguments) -> Value:
        result = self.flushed(_call(step, self.plain, arguments), step, arguments)
        left = arguments.get(0) or arguments["left"]
        if FLUSH in self.words and step is Truth.weight_quant_matmul:
            result = self._with_flushed_weights(result, *arguments.values())
        if not {*self.words} & {TRUNCATE, SPLIT_K}:
            return result
        squared = {
            key: Value(each.data.double().square(), each.format, each.block)
            if isinstance(each, Value)
            else each
            for key, each in arguments.items()
        }
        # The size that partial sums reach when the products have random signs.
        walk = _call(step, self._noiseless, squared).data.abs().sqrt_()
        return self._accumulated(result, left.shape[-1], result.data.abs(), walk, left.format.is_float)

    def flushed(self, result: Value, step: _Step | None = None, arguments: _Arguments | None = None) -> Value:
        """Any of the step's inputs may be flushed, and its result too."""
        if FLUSH not in self.words or not result.layers:
            return result
        arguments = arguments or {}
        changes = {key: each for key, given in arguments.items() if (each := _without_subnormals(given))}
        error = torch.zeros_like(result.data)
        for changed in [{key: each} for key, each in changes.items()] + [changes] * (len(changes) > 1):
            assert step is not None
            other = _call(step, self._noiseless, arguments | changed).data
            error = torch.maximum(error, (other - result.data).abs_().nan_to_num_(0, 0, 0))
            result = _maybe_nan(result, other.isnan() & result.data.isinf())
        # It may be subnormal before or after the errors so far.
        least, size = _least_normal(result.format), result.data.abs()
        may_be_subnormal = size - error - _DEVIATIONS * Noise(*result.layers).unit < least
        error += (size + error).clamp_(max=least).nan_to_num_(0) * may_be_subnormal
        # Errors of consecutive steps add up, and not in quadrature. Doubling each variance covers two steps.
        return noise.widened(result, 2 * error.square_(), typical_share=0)

    def _with_flushed_weights(self, result: Value, left: Value, right: Value, *factors: Any) -> Value:
        scale, offset = factors
        weight = dequantised(right.data, scale, offset, self._view)
        lost = left.data.double() @ weight.masked_fill(weight.abs() >= _least_normal(left.format), 0)
        return noise.widened(result, 2 * lost.nan_to_num_(0, 0, 0).square_(), typical_share=0)

    def _accumulated(self, x: Value, depth: int, size: Tensor, walk: Tensor, in_floats: bool = True) -> Value:
        """`size` is where the partial sums go steadily, and `walk` how far they stray on the way."""
        if TRUNCATE in self.words and in_floats:
            # Each product loses half of the accumulator's last bit on average. If their signs differ, these
            # losses mostly cancel, and only that of each block's sum is left.
            lost = size * depth + walk * (depth / _SHORTEST_BLOCK * 2 + _WALK_REACH * math.sqrt(depth))
            x = noise.widened(x, lost.mul_(ACCUMULATOR_ROUNDOFF).square_(), typical_share=0)
        if SPLIT_K in self.words and x.format.bits == 16 and depth > SHORTEST_SPLIT:
            splits = min(max(math.ceil(depth / (2 * SHORTEST_SPLIT)), 2), _MOST_SPLITS)
            rounding = noise.rounding_variance(torch.hypot(size, walk), x.format)
            before = Noise(*noise.widened(x, rounding.mul_(splits), _TYPICAL_SHARE).layers)
            if FLUSH in self.words:
                # The sum of any part may be flushed. Where the sums are large, two at most are that small.
                least = _least_normal(x.format)
                parts = (2 + splits**2 * least / walk).nan_to_num_(splits).clamp_(max=splits)
                before = before._replace(variance=before.variance + (parts * least).square_())
            reach = walk.nan_to_num(0, 0) * _WALK_REACH
            x = replace(x, layers=before._replace(high=before.high + reach, low=before.low - reach))
        return x


def _call(step: _Step, truth: Truth, arguments: _Arguments) -> Value:
    places = [each for key, each in arguments.items() if isinstance(key, int)]
    return step(truth, *places, **{key: each for key, each in arguments.items() if isinstance(key, str)})


def _maybe_nan(x: Value, where: Tensor) -> Value:
    """An infinity times a flushed number is NaN. The checks allow NaN where a sum can overflow both ways."""
    before = Noise(*x.layers)
    high, low = before.high.masked_fill(where, torch.inf), before.low.masked_fill(where, -torch.inf)
    return replace(x, layers=before._replace(high=high, low=low))


def _least_normal(number_format: Format) -> float:
    """0 for formats that may not be flushed: in narrow ones, the subnormals are a large part of the range."""
    is_wide = number_format.is_float and number_format.bits in (16, 32)
    return torch.finfo(number_format.host).tiny if is_wide else 0.0


def _without_subnormals(x: object) -> Value | None:
    """None unless it is an input that has some."""
    if not isinstance(x, Value) or not x.is_copy or not (least := _least_normal(x.format)):
        return None
    is_subnormal = (x.data.abs() < least) & (x.data != 0)
    return replace(x, data=x.data.masked_fill(is_subnormal, 0)) if is_subnormal.any() else None
