"""A golden on the host, in float64 over gloo, with each element's noise."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial, wraps
from operator import itemgetter
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2_harness.devices.communicators import Group
from mc2_harness.golden import applying, codes, dynamic, lossy, noise, quantising
from mc2_harness.golden.dequantising import dequantised, dequantised_rows
from mc2_harness.golden.noise import ACCUMULATOR_ROUNDOFF, Noise
from mc2_harness.golden.small_ops import ACTIVATIONS, SmallOps, column_blocks
from mc2_harness.golden.values import Index, Value
from mc2_harness.golden.views import EVERYTHING, Selection, View, in_float64, thin_product
from mc2_harness.tensors.formats import BF16, FP32, PACKED_SCALE, Dtype, Format, as_format
from mc2_harness.tensors.specs import row_pieces

# No activation of ours is steeper.
_STEEPEST_SLOPE = 1.13
# GELU's erf and tanh forms differ by up to 5e-4, and kernels use either.
_APPROXIMATION_ERROR = 2e-4
# A kernel finds a row's scale, and applies two scales, in fp32.
_SCALE_ROUNDINGS = 4
# As a share of the variance. With less, they cannot make the errors lean as truncating does.
_RARE_TIES = 0.1
# Up to so many elements, sharing out a sum costs more in messages than it saves.
_SUMMED_BY_ONE_RANK = 1 << 13
# An operand may hold as few different values.
_DISTINCT_VALUES = 16

# The variance that quantising some values adds to them.
_Loss = Callable[[Tensor], Tensor]


_Step = TypeVar("_Step", bound=Callable[..., Value])


def _carrying_noise(step: _Step) -> _Step:
    """For a step that is written for exact operands: adds the noise of those that are computed."""

    @wraps(step)
    def carried(truth: "Truth", *arguments: Any, **keywords: Any) -> Value:
        result = step(truth, *arguments, **keywords)
        given: dict[object, Any] = dict([*enumerate(arguments), *keywords.items()])
        computed = {key: each for key, each in given.items() if isinstance(each, Value) and not each.is_copy}

        def run(moved: list[Value]) -> list[Tensor]:
            changed = given | dict(zip(computed, moved, strict=True))
            places = (changed[place] for place in range(len(arguments)))
            return [
                step(
                    Truth(truth.group, with_noise=False), *places, **{key: changed[key] for key in keywords}
                ).data
            ]

        if not computed:
            return result
        if result.layers:
            operands = [truth.without_probe_noise(each) for each in computed.values()]
            [spread] = applying.spread_of(run, operands, [result.data])
            result = noise.widened(result, spread, applying.typical_share(operands))
        return replace(result, lossy=True, shares_noise=True)

    return cast(_Step, carried)


class Truth(SmallOps):
    def __init__(
        self, group: Group, view: View = EVERYTHING, with_noise: bool = True, is_probe: bool = False
    ) -> None:
        super().__init__(group)
        self._view = view
        self._with_noise = with_noise
        self._is_probe = is_probe

    @property
    def _transport(self) -> ProcessGroup:
        return self.group.on_host

    def matmul(self, left: Value, right: Value) -> Value:
        if left.is_copy and right.is_copy:
            return noise.rounded(self._product(left.data, right.data), left.format)
        weight = right.data.double()
        product = self._product(left.data, weight)
        left, right = map(self.without_probe_noise, (left, right))
        if left.layers and self._with_noise:
            variance = _row_noise(noise.passed_on(left), weight)
            product = noise.widened(product, variance, applying.typical_share([left]))
        if right.layers and self._with_noise:
            variance = _weight_noise(left.data.double(), noise.passed_on(right))
            product = noise.widened(product, variance, applying.typical_share([right]))
        return noise.rounded(replace(product, lossy=True, shares_noise=True), left.format)

    def apply(self, function: applying.Function, *values: object, out: applying.Out = None) -> Any:
        arguments = [self.without_probe_noise(each) if isinstance(each, Value) else each for each in values]
        return applying.applied(function, arguments, out, self._with_noise)

    def without_probe_noise(self, x: Value) -> Value:
        """On the probe nothing rounds before the first lossy step, so that step can be judged strictly."""
        if (
            not (self._is_probe and x.layers)
            or x.lossy
            or not torch.equal(x.format.round(x.data).double(), x.data)
        ):
            return x
        return noise.start(x, x.data.new_zeros(()))

    @_carrying_noise
    def quant_matmul(
        self,
        left: Value,
        right: Value,
        out: Dtype,
        *,
        left_scale: Value | None,
        right_scale: Value,
        bias: Value | None = None,
    ) -> Value:
        out = as_format(out)
        if left_scale and right_scale.block:
            weight = dequantised(right.data, right_scale, view=self._view)
            return noise.rounded(self._product_with(weight, right.shape[-1], left.data, left_scale), out)
        per_column = right_scale.data.double().flatten().expand(right.shape[-1])
        if isinstance(self._view, Selection):
            total = _times(self.add(self._product(left.data, right.data), bias), self._view(per_column))
        else:
            weight = dequantised(right.data, right_scale, view=self._view)
            product = self._product_with(weight, right.shape[-1], left.data)
            total = self.add(product, bias and Value(bias.data * per_column, bias.format))
        if left_scale:
            per_row = left_scale.data.double()
            total = _times(total, per_row.reshape((*left.shape[:-1], 1) if per_row.numel() > 1 else 1))
        return noise.rounded(total, out)

    def scale_product(self, first: Value, second: Value) -> Value:
        return Value(PACKED_SCALE.round(first.data.float() * second.data.float()), PACKED_SCALE)

    @_carrying_noise
    def weight_quant_matmul(self, left: Value, right: Value, scale: Value, offset: Value | None) -> Value:
        weight = dequantised(right.data, scale, offset, self._view)
        product = self._product_with(weight, right.shape[-1], left.data)
        if self._with_noise:
            # A kernel may round the weight twice: after the offset, and after the scale.
            roundings = noise.rounding_variance(weight, left.format) * (2 if offset else 1)
            variance = [_weight_noise(piece.double(), roundings) for piece in self._pieces(left.data)]
            product = noise.widened(product, torch.cat(variance, dim=-2))
        return noise.rounded(product, left.format)

    @_carrying_noise
    def grouped_matmul(self, left: Value, right: Value, ends: Index) -> Value:
        runs = zip(left.data.tensor_split(ends.host[:-1].tolist()), right.data, strict=True)
        return noise.rounded(self.join([self._product(run, weight) for run, weight in runs]), left.format)

    def dynamic_quant_matmul(
        self,
        left: Value,
        right: Value,
        out: Dtype,
        *,
        codes: Format,
        smooth: Value | None,
        right_scale: Value,
        bias: Value | None = None,
    ) -> Value:
        rows = dynamic.exact_rows(left.data.double() * (smooth.data if smooth else 1), codes)
        scales = {"left_scale": Value(rows.scales, FP32), "right_scale": right_scale}
        product = self.quant_matmul(Value(rows.codes, codes), right, FP32, **scales, bias=bias)
        product = replace(product, lossy=True)
        if not product.layers:
            return replace(product, format=as_format(out))
        weight = dequantised(right.data, right_scale)
        ties = _weight_noise(weight.mT, rows.tie_variance.mT).mT * rows.scales.double().square()
        product = noise.widened(product, ties.masked_fill_(rows.undefined, torch.inf), typical_share=1)
        product = noise.widened(product, noise.rounding_variance(product.data, FP32) * _SCALE_ROUNDINGS)
        product = noise.rounded(product, as_format(out))
        # One tie moves a whole row. Where ties are rare, the stricter checks of independent errors hold.
        share = (ties / Noise(*product.layers).variance).nan_to_num_(1).mean()
        return replace(product, shares_noise=bool(share > _RARE_TIES or rows.undefined.any()))

    def in_column_blocks(self, blocks: int, product: Callable[..., Value], *operands: Value | None) -> Value:
        # Cutting the operands first makes a view take the same columns of every block.
        cut = [each and each.map(partial(column_blocks, blocks=blocks)) for each in operands]
        parts = [product(*(each and each.map(itemgetter(i)) for each in cut)) for i in range(blocks)]
        return self.join([part.map(itemgetter(None)) for part in parts])

    @_carrying_noise
    def dequantize(self, x: Value, scale: Value, out: Dtype) -> Value:
        return noise.rounded(self._exact(dequantised(x.data, scale)), as_format(out))

    def fake_quantise(self, x: Value, codes: Dtype) -> Value:
        return quantising.truth_of(x, as_format(codes), self._with_noise)

    def from_mx(self, codes: Value, scales: Value) -> Value:
        return Value(codes.data * quantising.per_element(scales.data, codes.shape[-1]), BF16)

    def add(self, x: Value, addend: Value | None) -> Value:
        if addend is None:
            return x
        if x.is_copy and addend.is_copy and not x.format.is_float:
            return replace(x, data=(x.data + addend.data).to(x.data.dtype))
        x = noise.lifted(x, self._with_noise)
        # A computed addend is within the view already.
        term = addend.data if addend.width is not None else self._view(addend.data)
        total = replace(
            x,
            data=x.data + term,
            depth=max(x.depth, addend.depth),
            lossy=x.lossy or addend.lossy,
            shares_noise=x.shares_noise or addend.shares_noise,
        )
        if x.layers:
            exact = term.new_zeros(())
            other = addend.layers or Noise(exact, exact, term.clamp(min=0), term.clamp(max=0))
            layers = tuple(
                (ours + theirs).expand_as(total.data) for ours, theirs in zip(x.layers, other, strict=True)
            )
            # A kernel may start its accumulator from the addend.
            carried = noise.drift(term, x.depth).add_(term.abs(), alpha=ACCUMULATOR_ROUNDOFF * x.depth**0.5)
            total = noise.widened(replace(total, layers=layers), carried.square_())
        return noise.rounded(total, x.format)

    def cast(self, x: Value, out: Dtype) -> Value:
        to = as_format(out)
        if x.is_copy:
            return replace(x, data=to.round(applying.within(x.data, to)), format=to)
        if to.bits > 8:
            return noise.rounded(x, to)
        saturated = x.data.clamp(-to.largest - (not to.is_float), to.largest)
        return noise.rounded(replace(x, data=saturated, lossy=True), to)

    def quantise(self, x: Value, out: Dtype) -> Value:
        return codes.quantised(noise.lifted(x, self._with_noise), as_format(out))

    def activation(self, x: Value, name: str) -> Value:
        x = self._lifted(x)
        result = replace(x, data=ACTIVATIONS[name](x.data), lossy=x.lossy or name != "relu")
        if x.layers:
            before = Noise(*x.layers)
            # An infinity of either sign can come out as anything.
            reach = torch.maximum(before.high, -before.low)
            growth = _STEEPEST_SLOPE**2
            result = replace(
                result, layers=Noise(before.variance * growth, before.typical * growth, reach, -reach)
            )
            if name == "gelu":
                result = noise.widened(result, (x.data.abs().clamp(max=1) ** 2 * _APPROXIMATION_ERROR) ** 2)
        return noise.rounded(result, x.format)

    @_carrying_noise
    def segment_sum(self, x: Value, segments: Index, count: int) -> Value:
        def per_segment(rows: Tensor) -> Tensor:
            return rows.new_zeros((count, *rows.shape[1:])).index_add_(0, segments.host, rows)

        rows = x.data.double()
        total = Value(per_segment(rows), FP32)
        if self._with_noise:
            additions = per_segment(torch.ones_like(rows[:, :1]))
            magnitude = per_segment(rows.abs())
            wander = ACCUMULATOR_ROUNDOFF * magnitude * (additions.sqrt() + additions / 8)
            high = per_segment(rows.clamp(min=0))
            total = replace(total, layers=Noise(wander**2, wander**2, high, per_segment(rows.clamp(max=0))))
        return noise.rounded(total, x.format)

    def all_reduce(self, x: Value) -> Value:
        x, shape, ranks = self._lifted(x), x.data.shape, self.group.size
        if 0 < shape.numel() <= _SUMMED_BY_ONE_RANK:
            terms = x.map(lambda tensor: tensor[None]).map_rows(lambda own: self.group.to_first(own[0]))
            return (x if self.group.rank else noise.summed(terms)).map_rows(self.group.from_first)
        share = self._sum_own_share(
            x.map(lambda tensor: F.pad(tensor.flatten(), (0, -shape.numel() % ranks)))
        )
        whole = self.all_gather(share.map(lambda tensor: tensor[None]))
        return whole.map(lambda tensor: tensor.flatten()[: shape.numel()].view(shape))

    def int8_all_reduce(self, x: Value, term_scale: Value, sum_scale: Value) -> Value:
        first, second = (self._view(scale.data.flatten()) for scale in (term_scale, sum_scale))
        return self._lossy_all_reduce(
            x, x.format, partial(lossy.int8_variance, steps=first), partial(lossy.int8_variance, steps=second)
        )

    def fp8_all_reduce(self, x: Value, element: Format, out: Format) -> Value:
        loss = partial(lossy.fp8_variance, element=element)
        return replace(self._lossy_all_reduce(x, out, loss, loss), lossy=True)

    def _lossy_all_reduce(self, x: Value, out: Format, term_loss: _Loss, sum_loss: _Loss) -> Value:
        """The decoded terms are summed in fp32."""
        if not x.layers:
            return self.cast(self.all_reduce(x), out)
        total = self.all_reduce(replace(noise.widened(x, term_loss(x.data)), format=FP32))
        return self.cast(noise.widened(total, sum_loss(total.data)), out)

    def reduce_scatter(self, x: Value) -> Value:
        return self._sum_own_share(self._lifted(x))

    def all_gather(self, x: Value) -> Value:
        # One step, where gloo's all-gather takes one for each rank.
        return self.all_to_all(self.join([x] * self.group.size))

    def _sum_own_share(self, x: Value) -> Value:
        ranks = self.group.size
        terms = self.all_to_all(x.map(lambda tensor: tensor.unflatten(0, (ranks, len(tensor) // ranks))))
        return noise.summed(terms)

    def join(self, parts: Sequence[Value]) -> Value:
        are_copies = all(part.is_copy for part in parts)
        return super().join(parts if are_copies else [noise.lifted(part, self._with_noise) for part in parts])

    def _lifted(self, x: Value) -> Value:
        """Sums of integers stay exact."""
        return noise.lifted(x, self._with_noise) if x.format.is_float else x

    def _exact(self, data: Tensor) -> Value:
        value = Value(data, FP32)
        return noise.start(value, noise.rounding_variance(data, FP32)) if self._with_noise else value

    def _product(self, left: Tensor, right: Tensor) -> Value:
        """As an fp32 accumulator holds it."""
        return self._product_with(self._view(right), right.shape[-1], left)

    def _pieces(self, left: Tensor, scale: Value | None = None) -> Iterable[Tensor]:
        """Thin products are bound by memory; wide ones need all their rows at once to be quick."""
        if self._view is EVERYTHING:
            return [dequantised(left, scale) if scale else left]
        return dequantised_rows(left, scale) if scale else row_pieces(left)

    def _product_with(
        self, weight: Tensor, width: int, left: Tensor, left_scale: Value | None = None
    ) -> Value:
        """`weight` is the view of one that has `width` columns."""
        depth = left.shape[-1]
        products, squares = [], []
        multiply = torch.matmul if self._view is EVERYTHING else thin_product
        squared_weight = weight.square() if self._with_noise else weight
        for piece in self._pieces(left, left_scale):
            rows = in_float64(piece)
            products.append(multiply(rows, weight))
            if self._with_noise:
                squares.append(multiply(rows.square(), squared_weight))
        hidden_width = None if self._view is EVERYTHING else width
        product = Value(torch.cat(products, dim=-2), FP32, depth=depth, width=hidden_width)
        if not self._with_noise:
            return product
        # Each addition rounds a partial sum. Its size follows from the products, and not from either operand.
        partial_sums = torch.cat(squares, dim=-2).sqrt_()
        floor = noise.drift(product.data, depth).add_(partial_sums, alpha=ACCUMULATOR_ROUNDOFF * depth**0.5)
        return noise.start(product, floor.square_())


def _times(x: Value, factor: Tensor) -> Value:
    scaled = replace(x, data=x.data * factor)
    if not x.layers:
        return scaled
    before = Noise(*x.layers)
    # An end of 0 stays there under an infinite factor.
    ends = [(end * factor).masked_fill_(end == 0, 0) for end in (before.high, before.low)]
    layers = Noise(
        before.variance * factor**2, before.typical * factor**2, torch.maximum(*ends), torch.minimum(*ends)
    )
    return replace(scaled, layers=layers)


def _weight_noise(left: Tensor, roundings: Tensor) -> Tensor:
    """`roundings` is the right operand's variance. Equal values round alike, so their errors can add up."""
    return left.square() @ roundings + (left @ roundings.sqrt()).square() / _DISTINCT_VALUES


def _row_noise(roundings: Tensor, right: Tensor) -> Tensor:
    """The same for the left operand's variance."""
    return roundings @ right.square() + (roundings.sqrt() @ right).square() / _DISTINCT_VALUES
