"""A golden on the device, in the case's own formats: the precision benchmark and the speed baseline."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2_harness.devices import collectives
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.device import Device
from mc2_harness.golden import applying, codes, dynamic, lossy, quantised_cascade, quantising
from mc2_harness.golden.small_ops import ACTIVATIONS, SmallOps, column_blocks
from mc2_harness.golden.values import Index, Value
from mc2_harness.tensors.formats import BF16, FP32, INT8, PACKED_SCALE, Dtype, Format, as_format
from mc2_harness.tensors.specs import spread


class Cascade(SmallOps):
    def __init__(
        self, group: Group, device: Device, with_magnitude: bool = False, timed: bool = False
    ) -> None:
        """With magnitude, a sum over ranks gains one layer: the sum of its terms' absolute values.

        If it is timed, all_reduce overwrites its operand, as it does in a model. Nothing reads those values.
        """
        super().__init__(group)
        self._device = device
        self._with_magnitude = with_magnitude
        self._timed = timed

    @property
    def _transport(self) -> ProcessGroup:
        return self.group.on_device

    def matmul(self, left: Value, right: Value) -> Value:
        return Value(self._device.matmul(left.data, right.data), left.format)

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
        scales, out = (left_scale, right_scale), as_format(out)
        return Value(quantised_cascade.quant_matmul(self._device, left, right, out, scales, bias), out)

    def scale_product(self, first: Value, second: Value) -> Value:
        pack = self._device.find_kernel("npu_trans_quant_param")
        return Value(pack(first.data * second.data), PACKED_SCALE)

    def weight_quant_matmul(self, left: Value, right: Value, scale: Value, offset: Value | None) -> Value:
        product = quantised_cascade.weight_quant_matmul(self._device, left, right, scale, offset)
        return Value(product, left.format)

    def dequantize(self, x: Value, scale: Value, out: Dtype) -> Value:
        out = as_format(out)
        values, scales = (quantised_cascade.widened(each, torch.float32) for each in (x, scale))
        return Value((values * spread(scales, scale.block, values.shape)).to(out.stored), out)

    def fake_quantise(self, x: Value, codes: Dtype) -> Value:
        values = quantising.there_and_back(x.data.float(), as_format(codes))
        return Value(values.to(x.format.stored), x.format)

    def from_mx(self, codes: Value, scales: Value) -> Value:
        values, factors = (quantised_cascade.widened(each, BF16.stored) for each in (codes, scales))
        return Value(values * quantising.per_element(factors, values.shape[-1]), BF16)

    def grouped_matmul(self, left: Value, right: Value, ends: Index) -> Value:
        grouped_matmul = self._device.find_kernel("npu_grouped_matmul")
        groups = {"group_list": ends.to_device_of(left.data), "split_item": 3, "group_type": 0}
        [product] = grouped_matmul([left.data], [right.data], **groups)
        return Value(product, left.format)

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
        rows = left.data.float() * smooth.data.float() if smooth else left.data.float()
        scaled, scales = dynamic.scaled_rows(rows, codes)
        held = codes if codes.is_float else INT8
        quantised = Value(applying.within(scaled, held).to(held.stored), held)
        left_scale = Value(scales, FP32)
        return self.quant_matmul(
            quantised, right, out, left_scale=left_scale, right_scale=right_scale, bias=bias
        )

    def in_column_blocks(self, blocks: int, product: Callable[..., Value], *operands: Value | None) -> Value:
        return product(*operands).map(partial(column_blocks, blocks=blocks))

    def take(self, x: Value, rows: Index | ArrayLike) -> Value:
        """Rows of a table in host memory go to the device."""
        # Not every chip can index the 8-bit floats.
        as_bytes = x.map(lambda tensor: tensor.view(torch.int8)) if x.data.element_size() == 1 else x
        taken = super().take(as_bytes, rows)
        return taken.map(lambda tensor: tensor.to(self._device.torch_device).view(x.data.dtype))

    def add(self, x: Value, addend: Value | None) -> Value:
        return x if addend is None else Value((x.data + addend.data).to(x.format.stored), x.format)

    def given(self, values: Index | ArrayLike, dtype: Dtype = "int32") -> Value:
        return super().given(values, dtype).map(lambda tensor: tensor.to(self._device.torch_device))

    def cast(self, x: Value, out: Dtype) -> Value:
        to = as_format(out)
        plain = x if x.format.code is None else replace(x, data=quantised_cascade.widened(x, torch.float32))
        return replace(plain.map(lambda tensor: applying.within(tensor, to).to(to.stored)), format=to)

    def quantise(self, x: Value, out: Dtype) -> Value:
        to, values = as_format(out), quantised_cascade.widened(x, torch.float32)
        if to.code is None:
            return Value(applying.within(values, to).to(to.stored), to)
        # torch has no cast to these formats, so the host looks their codes up.
        return Value(to.encode(codes.nearest(values.cpu(), to)).to(values.device), to)

    def apply(self, function: applying.Function, *values: object, out: applying.Out = None) -> Any:
        def as_argument(value: Value) -> Tensor:
            dtype = torch.int64 if applying.is_index(value.format) else torch.float32
            widened = quantised_cascade.widened(value, dtype)
            return widened.clone() if widened is value.data else widened

        arguments = [as_argument(each) if isinstance(each, Value) else each for each in values]
        # Tensors that the function makes belong beside its arguments.
        with self._device.torch_device:
            returned = function(*arguments)
        results, first = (
            applying.results_of(returned),
            next(each for each in values if isinstance(each, Value)),
        )
        formats = applying.formats_of(out, first.format, len(results))
        made = [
            Value(applying.within(each, to).to(to.stored), to)
            for each, to in zip(results, formats, strict=True)
        ]
        return applying.like_returned(returned, made)

    def activation(self, x: Value, name: str) -> Value:
        return Value(ACTIVATIONS[name](x.data), x.format)

    def segment_sum(self, x: Value, segments: Index, count: int) -> Value:
        rows = x.data.float()
        total = rows.new_zeros((count, *rows.shape[1:])).index_add_(0, segments.to_device_of(rows), rows)
        return Value(total.to(x.format.stored), x.format)

    def all_reduce(self, x: Value) -> Value:
        def reduce(terms: torch.Tensor) -> torch.Tensor:
            total = terms.contiguous() if self._timed else terms.clone(memory_format=torch.contiguous_format)
            collectives.all_reduce(total, self._transport)
            return total

        return self._terms(x).map_rows(reduce)

    def int8_all_reduce(self, x: Value, term_scale: Value, sum_scale: Value) -> Value:
        first, second = term_scale.data.float(), sum_scale.data.float()
        terms = self._own_share(lossy.to_int8(x.data.flatten(0, -2).float() / first))
        total = self._all_shares(lossy.to_int8(terms.float().sum(0) * (first / second)), x)
        return Value((total.float() * second).to(x.format.stored).view(x.data.shape), x.format)

    def fp8_all_reduce(self, x: Value, element: Format, out: Format) -> Value:
        elements, factors = map(self._own_share, lossy.to_fp8(x.data.flatten(0, -2), element))
        share = (elements.float() / factors).sum(0).flatten(-2)
        elements, factors = (self._all_shares(each, x) for each in lossy.to_fp8(share, element))
        total = (elements.float() / factors).flatten(-2)[:, : x.data.shape[-1]]
        return Value(total.to(out.stored).reshape(x.data.shape), out)

    def _own_share(self, rows: Tensor) -> Tensor:
        """Each rank's block of the rows that this rank sums."""
        ranks = self.group.size
        as_bytes = rows.contiguous().view(torch.int8)
        padded = torch.cat([as_bytes, as_bytes.new_zeros((-len(rows) % ranks, *as_bytes.shape[1:]))])
        return torch.unflatten(self.all_to_all(Value(padded, INT8)).data.view(rows.dtype), 0, (ranks, -1))

    def _all_shares(self, share: Tensor, like: Value) -> Tensor:
        return self.all_gather(Value(share, INT8)).data[: like.data.shape[:-1].numel()]

    def reduce_scatter(self, x: Value) -> Value:
        rows = len(x.data) // self.group.size
        return self._move(self._terms(x), rows, partial(collectives.reduce_scatter, group=self._transport))

    def all_gather(self, x: Value) -> Value:
        return self._move(
            x, len(x.data) * self.group.size, partial(collectives.all_gather, group=self._transport)
        )

    def _terms(self, x: Value) -> Value:
        return replace(x, layers=(x.data.abs(),)) if self._with_magnitude else x
