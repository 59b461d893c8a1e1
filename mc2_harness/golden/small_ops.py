"""The unfused operations that goldens are written in."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, starmap
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2_harness.devices import collectives
from mc2_harness.devices.communicators import Group
from mc2_harness.golden.applying import Function, Out
from mc2_harness.golden.values import Index, Part, Value, as_index
from mc2_harness.tensors.formats import Dtype, Format, as_format

Ops = TypeVar("Ops", bound="SmallOps")

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
    "fastgelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def column_blocks(matrix: Tensor, blocks: int) -> Tensor:
    """[..., N] as [blocks, ..., N / blocks]."""
    return matrix.reshape(*matrix.shape[:-1], blocks, matrix.shape[-1] // blocks).movedim(-2, 0)


class SmallOps(ABC):
    """Interpreted on the device it is the cascade; on the host, in float64, the truth.

    Collectives act on the first axis, over the whole world; `ops.ep` and `ops.tp` narrow them.
    """

    def __init__(self, group: Group) -> None:
        self.group = group

    @property
    def ep(self: Ops) -> Ops:
        return self._within(self.group.ep)

    @property
    def tp(self: Ops) -> Ops:
        return self._within(self.group.tp)

    def _within(self: Ops, group: Group) -> Ops:
        narrowed = copy.copy(self)
        narrowed.group = group
        return narrowed

    @property
    @abstractmethod
    def _transport(self) -> ProcessGroup: ...

    @abstractmethod
    def matmul(self, left: Value, right: Value) -> Value:
        """left @ right, in left's format. Leading axes are batches."""

    @abstractmethod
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
        """(left @ right + bias) * left_scale * right_scale, with one scale per tensor, row or column.

        Scales that have a block apply to their operands instead, and take no bias.
        """

    @abstractmethod
    def scale_product(self, first: Value, second: Value) -> Value:
        """The fp32 product of two scales, cut to the 19 bits of a packed scale."""

    @abstractmethod
    def weight_quant_matmul(self, left: Value, right: Value, scale: Value, offset: Value | None) -> Value:
        """left @ ((right + offset) * scale), in left's format. The scale and the offset have a block."""

    @abstractmethod
    def grouped_matmul(self, left: Value, right: Value, ends: Index) -> Value:
        """Cuts left into runs that end at these rows, and multiplies run i by right[i]."""

    def grouped_quant_matmul(
        self, left: Value, right: Value, ends: Index, out: Dtype, *, left_scale: Value, right_scale: Value
    ) -> Value:
        """A quant_matmul for each run of grouped_matmul. Scales without a block serve all the runs."""

        def product(group: int, rows: slice) -> Value:
            own_rows, own_weight = itemgetter(rows), itemgetter(group)
            return self.quant_matmul(
                left.map(own_rows),
                right.map(own_weight),
                out,
                left_scale=left_scale.map(own_rows) if left_scale.block else left_scale,
                right_scale=right_scale.map(own_weight) if right_scale.block else right_scale,
            )

        runs = starmap(slice, pairwise([0, *ends.host.tolist()]))
        return self.join(list(starmap(product, enumerate(runs))))

    @abstractmethod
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
        """quant_matmul, after each row of the input left * smooth was scaled to fill the range of `codes`."""

    @abstractmethod
    def in_column_blocks(self, blocks: int, product: Callable[..., Value], *operands: Value | None) -> Value:
        """product(*operands), as [blocks, ..., N / blocks]. Each operand has a column for each of the N."""

    @abstractmethod
    def dequantize(self, x: Value, scale: Value, out: Dtype) -> Value:
        """x * scale, for a scale with a block."""

    @abstractmethod
    def fake_quantise(self, x: Value, codes: Dtype) -> Value:
        """x after a trip through these codes: int8 with one scale a row, or fp8 and fp4 as MX."""

    @abstractmethod
    def from_mx(self, codes: Value, scales: Value) -> Value:
        """The exact bf16 values of an MX input. Each e8m0 scale serves 32 codes of the last axis."""

    @abstractmethod
    def add(self, x: Value, addend: Value | None) -> Value:
        """x plus the addend, if there is one, in x's format."""

    @abstractmethod
    def cast(self, x: Value, out: Dtype) -> Value: ...

    @abstractmethod
    def quantise(self, x: Value, out: Dtype) -> Value:
        """The nearest codes of a float format of 8 bits or fewer. A kernel must give the same ones."""

    @abstractmethod
    def apply(self, function: Function, *values: object, out: Out = None) -> Any:
        """A local step in plain torch, computed in fp32 and rounded to `out`, or to the first value's dtype.

        Arguments that are no values are passed as they are. A tuple of tensors gives a tuple of values.
        """

    @abstractmethod
    def activation(self, x: Value, name: str) -> Value:
        """One of ACTIVATIONS."""

    @abstractmethod
    def segment_sum(self, x: Value, segments: Index, count: int) -> Value:
        """Adds row i of x to row segments[i] of `count` rows, in fp32, and rounds once."""

    @abstractmethod
    def all_reduce(self, x: Value) -> Value: ...

    @abstractmethod
    def int8_all_reduce(self, x: Value, term_scale: Value, sum_scale: Value) -> Value:
        """The terms travel as int8 under one scale per column, and their sum under another."""

    @abstractmethod
    def fp8_all_reduce(self, x: Value, element: Format, out: Format) -> Value:
        """The fp32 terms and their sum travel as `element`, with a scale for each 128 columns of a row."""

    @abstractmethod
    def reduce_scatter(self, x: Value) -> Value: ...

    @abstractmethod
    def all_gather(self, x: Value) -> Value: ...

    def all_to_all(self, x: Value) -> Value:
        """Sends row block r to rank r."""
        return self._move(x, len(x.data), partial(collectives.all_to_all, group=self._transport))

    def all_to_all_v(self, x: Value, send: Sequence[int], receive: Sequence[int]) -> Value:
        """Sends the next send[r] rows to rank r, and joins the receive[r] rows that each sends here."""

        def exchange(received: Tensor, sent: Tensor) -> None:
            collectives.all_to_all(received, sent, self._transport, receive, send)

        return self._move(x, sum(receive), exchange)

    def take(self, x: Value, rows: Index | ArrayLike) -> Value:
        """The rows with these numbers."""
        index = as_index(rows)
        return x.map(lambda tensor: tensor.index_select(0, index.to_device_of(tensor)))

    def join(self, parts: Sequence[Value]) -> Value:
        """Stacks the parts' rows."""
        data, *layers = map(torch.cat, zip(*((part.data, *part.layers) for part in parts), strict=False))
        return replace(
            parts[0],
            data=data,
            layers=tuple(layers),
            depth=max(part.depth for part in parts),
            lossy=any(part.lossy for part in parts),
            shares_noise=any(part.shares_noise for part in parts),
        )

    def given(self, values: Index | ArrayLike, dtype: Dtype = "int32") -> Value:
        """Whole numbers that the operator has worked out itself, such as counts."""
        return Value(as_index(values).host.to(as_format(dtype).stored), as_format(dtype))

    def prefix(self, x: Value, capacity: int) -> Value:
        """An output of `capacity` rows that starts with x. Its other rows are not defined."""
        return replace(x, part=Part(torch.arange(len(x.data)), capacity))

    def masked(self, x: Value, defined: ArrayLike) -> Value:
        """An output like x, of which only the rows that are true in `defined` count."""
        rows = Index(np.flatnonzero(defined))
        return replace(self.take(x, rows), part=Part(rows.host, len(x.data)))

    @staticmethod
    def _move(x: Value, rows: int, collective: Callable[[Tensor, Tensor], object]) -> Value:
        """Runs a collective that fills a new tensor of so many rows."""

        def move(tensor: Tensor) -> Tensor:
            # Neither gloo nor HCCL takes the 8-bit floats.
            sent = (tensor.view(torch.int8) if tensor.element_size() == 1 else tensor).contiguous()
            received = sent.new_empty((rows, *sent.shape[1:]))
            collective(received, sent)
            return received.view(tensor.dtype)

        return x.map_rows(move)
