"""A golden on the host, in float64 over gloo, with each element's noise."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2_harness.devices.communicators import Group
from mc2_harness.op_interface import noise
from mc2_harness.op_interface.noise import ACCUMULATOR_ROUNDOFF, Noise
from mc2_harness.op_interface.small_ops import ACTIVATIONS, SmallOps
from mc2_harness.op_interface.values import Value
from mc2_harness.op_interface.views import EVERYTHING, View
from mc2_harness.tensors.formats import FP32, Format
from mc2_harness.tensors.specs import row_pieces, spread

# No activation of ours is steeper.
_STEEPEST_SLOPE = 1.13
# GELU's erf and tanh forms differ by up to 5e-4, and kernels use either.
_APPROXIMATION_ERROR = 2e-4


class Truth(SmallOps):
    def __init__(self, group: Group, view: View = EVERYTHING, with_noise: bool = True) -> None:
        super().__init__(group)
        self._view = view
        self._with_noise = with_noise

    @property
    def _transport(self) -> ProcessGroup:
        return self.group.on_host

    def matmul(self, left: Value, right: Value) -> Value:
        return noise.rounded(self._product(left.data, right.data), left.format)

    def quant_matmul(
        self,
        left: Value,
        right: Value,
        out: Format,
        *,
        left_scale: Value | None,
        right_scale: Value,
        bias: Value | None = None,
    ) -> Value:
        if left_scale and right_scale.block:
            product = self._product(_scaled(left.data, left_scale), _scaled(right.data, right_scale))
            return noise.rounded(self.add(product, bias), out)
        per_column = right_scale.data.double().flatten()
        product = self._product(left.data, right.data * per_column)
        total = self.add(product, bias and replace(bias, data=bias.data * per_column))
        if left_scale:
            per_row = left_scale.data.double()
            total = _times(total, per_row.reshape((*left.shape[:-1], 1) if per_row.numel() > 1 else 1))
        return noise.rounded(total, out)

    def weight_quant_matmul(self, left: Value, right: Value, scale: Value, offset: Value | None) -> Value:
        shifted = right.data.double()
        if offset:
            shifted = shifted + spread(offset.data, offset.block, right.shape)
        weight = _scaled(shifted, scale)
        product = self._product(left.data, weight)
        if self._with_noise:
            # A kernel may round the weight twice: after the offset, and after the scale.
            roundings = noise.rounding_variance(self._view(weight), left.format) * (2 if offset else 1)
            product = noise.widened(product, _weight_noise(left.data.double(), roundings))
        return noise.rounded(product, left.format)

    def grouped_matmul(self, left: Value, right: Value, rows: Sequence[int]) -> Value:
        runs = zip(left.data.split(list(rows)), right.data, strict=True)
        return noise.rounded(self.join([self._product(run, weight) for run, weight in runs]), left.format)

    def dequantize(self, x: Value, scale: Value, out: Format) -> Value:
        return noise.rounded(self._exact(_scaled(x.data, scale)), out)

    def add(self, x: Value, addend: Value | None) -> Value:
        if addend is None:
            return x
        term = self._view(addend.data)
        total = replace(x, data=x.data + term)
        if x.layers:
            before = Noise(*x.layers)
            reach = {"high": before.high + term.clamp(min=0), "low": before.low + term.clamp(max=0)}
            total = replace(total, layers=before._replace(**reach))
        return noise.rounded(total, x.format)

    def cast(self, x: Value, out: Format) -> Value:
        return noise.rounded(x, out)

    def activation(self, x: Value, name: str) -> Value:
        result = replace(x, data=ACTIVATIONS[name](x.data), lossy=name != "relu")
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

    def segment_sum(self, x: Value, segments: Sequence[int], count: int) -> Value:
        index = torch.tensor(segments, dtype=torch.int64)

        def per_segment(rows: Tensor) -> Tensor:
            return rows.new_zeros((count, *rows.shape[1:])).index_add_(0, index, rows)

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
        shape, ranks = x.data.shape, self.group.size
        share = self._sum_own_share(
            x.map(lambda tensor: F.pad(tensor.flatten(), (0, -shape.numel() % ranks)))
        )
        whole = self.all_gather(share.map(lambda tensor: tensor[None]))
        return whole.map(lambda tensor: tensor.flatten()[: shape.numel()].view(shape))

    def reduce_scatter(self, x: Value) -> Value:
        return self._sum_own_share(x)

    def all_gather(self, x: Value) -> Value:
        # One step, where gloo's all-gather takes one for each rank.
        return self.all_to_all(self.join([x] * self.group.size))

    def _sum_own_share(self, x: Value) -> Value:
        ranks = self.group.size
        terms = self.all_to_all(x.map(lambda tensor: tensor.unflatten(0, (ranks, len(tensor) // ranks))))
        return noise.summed(terms)

    def _exact(self, data: Tensor) -> Value:
        value = Value(data, FP32)
        return noise.start(value, noise.rounding_variance(data, FP32)) if self._with_noise else value

    def _product(self, left: Tensor, right: Tensor) -> Value:
        """As an fp32 accumulator holds it."""
        weight = self._view(right)
        depth = left.shape[-1]
        products, row_norms = [], []
        # Thin products are bound by memory; wide ones need all their rows at once to be quick.
        for piece in [left] if self._view is EVERYTHING else row_pieces(left):
            rows = piece.double()
            products.append(rows @ weight)
            if self._with_noise:
                row_norms.append(torch.linalg.vector_norm(rows, dim=-1, keepdim=True))
        width = None if self._view is EVERYTHING else right.shape[-1]
        product = Value(torch.cat(products, dim=-2), FP32, depth=depth, width=width)
        if not self._with_noise:
            return product
        column_norms = weight.square().sum(-2, keepdim=True).sqrt_().mul_(ACCUMULATOR_ROUNDOFF)
        floor = noise.drift(product.data, depth).addcmul_(torch.cat(row_norms, dim=-2), column_norms)
        return noise.start(product, floor.square_())


def _scaled(operand: Tensor, scale: Value) -> Tensor:
    return operand.double() * spread(scale.data, scale.block, operand.shape)


def _times(x: Value, factor: Tensor) -> Value:
    scaled = replace(x, data=x.data * factor)
    if not x.layers:
        return scaled
    before = Noise(*x.layers)
    ends = before.high * factor, before.low * factor
    layers = Noise(
        before.variance * factor**2, before.typical * factor**2, torch.maximum(*ends), torch.minimum(*ends)
    )
    return replace(scaled, layers=layers)


def _weight_noise(left: Tensor, roundings: Tensor) -> Tensor:
    """Equal integers under one scale round alike, so their errors add up where left has a mean."""
    independent = left.square() @ roundings
    distinct_weights = 16
    return independent + (left @ roundings.sqrt()).square() / distinct_weights
