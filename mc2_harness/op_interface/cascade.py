"""A golden on the device, in the case's own formats: the benchmark for precision and the baseline for speed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from mc2_harness.devices.communicators import Group
from mc2_harness.devices.device import Device
from mc2_harness.op_interface.small_ops import ACTIVATIONS, SmallOps
from mc2_harness.op_interface.values import Value
from mc2_harness.tensors.formats import Format

# Newer releases of torch rename these, and warn of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Cascade(SmallOps):
    def __init__(self, group: Group, device: Device, with_magnitude: bool = False) -> None:
        """With magnitude, a sum over ranks gains one layer: the sum of its terms' absolute values."""
        super().__init__(group)
        self._device = device
        self._with_magnitude = with_magnitude

    @property
    def _transport(self) -> ProcessGroup:
        return self.group.on_device

    def matmul(self, left: Value, right: Value) -> Value:
        return Value(self._device.matmul(left.data, right.data), left.format)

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
        raise NotImplementedError

    def weight_quant_matmul(self, left: Value, right: Value, scale: Value, offset: Value | None) -> Value:
        raise NotImplementedError

    def dequantize(self, x: Value, scale: Value, out: Format) -> Value:
        raise NotImplementedError

    def grouped_matmul(self, left: Value, right: Value, rows: Sequence[int]) -> Value:
        ends = torch.tensor(list(accumulate(rows))).to(self._device.torch_device)
        grouped_matmul = self._device.find_kernel("npu_grouped_matmul")
        [product] = grouped_matmul([left.data], [right.data], group_list=ends, split_item=3, group_type=0)
        return Value(product, left.format)

    def add(self, x: Value, addend: Value | None) -> Value:
        return x if addend is None else Value((x.data + addend.data).to(x.format.stored), x.format)

    def cast(self, x: Value, out: Format) -> Value:
        return replace(x.map(lambda tensor: tensor.to(out.stored)), format=out)

    def activation(self, x: Value, name: str) -> Value:
        return Value(ACTIVATIONS[name](x.data), x.format)

    def segment_sum(self, x: Value, segments: Sequence[int], count: int) -> Value:
        rows = x.data.float()
        index = torch.tensor(segments, dtype=torch.int64).to(rows.device)
        total = rows.new_zeros((count, *rows.shape[1:])).index_add_(0, index, rows)
        return Value(total.to(x.format.stored), x.format)

    def all_reduce(self, x: Value) -> Value:
        total = self._terms(x).map(torch.Tensor.contiguous)
        for tensor in (total.data, *total.layers):
            dist.all_reduce(tensor, group=self._transport)
        return total

    def reduce_scatter(self, x: Value) -> Value:
        rows = len(x.data) // self.group.size
        return self._move(self._terms(x), rows, partial(_reduce_scatter, group=self._transport))

    def all_gather(self, x: Value) -> Value:
        return self._move(x, len(x.data) * self.group.size, partial(_all_gather, group=self._transport))

    def _terms(self, x: Value) -> Value:
        return replace(x, layers=(x.data.abs(),)) if self._with_magnitude else x
