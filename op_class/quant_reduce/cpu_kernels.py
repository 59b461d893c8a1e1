"""QuantAllReduce and QuantReduceScatter: the sum of dequantised tensors, with no matmul."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mc2_harness.devices.cpu_kernels import checks, tiling
from mc2_harness.devices.cpu_kernels.quantised import spread
from mc2_harness.tensors.formats import E8M0, FP32, INT8, MX_BLOCK

_FP32_SCALE_BLOCK = 128


def quant_all_reduce(
    x: Tensor,
    scales: Tensor,
    hcom: str,
    world_size: int,
    *,
    reduce_op: str = "sum",
    output_dtype: int | None = None,
    x_dtype: int | None = None,
    scales_dtype: int | None = None,
) -> Iterator[Tensor]:
    """Sums x * scales over the ranks in fp32."""
    group = checks.communicator(hcom, world_size)
    term = _Dequantised(x, scales, x_dtype, scales_dtype)
    checks.documented(term.m % world_size == 0, f"{term.m} rows must be divisible by the {world_size} ranks")
    y = x.new_empty(x.shape, dtype=_sum_dtype(reduce_op, output_dtype))
    yield y
    tiling.all_reduce_rows(term.rows, y.flatten(0, -2), term.tile_count(), group)


def quant_reduce_scatter(
    x: Tensor,
    scales: Tensor,
    hcom: str,
    world_size: int,
    *,
    reduce_op: str = "sum",
    output_dtype: int | None = None,
    x_dtype: int | None = None,
    scales_dtype: int | None = None,
) -> Iterator[Tensor]:
    """The same sum as a matrix, of which rank r keeps row block r."""
    group = checks.communicator(hcom, world_size)
    term = _Dequantised(x, scales, x_dtype, scales_dtype)
    shape = (checks.divides("the number of rows", term.m, world_size), term.hidden)
    y = x.new_empty(shape, dtype=_sum_dtype(reduce_op, output_dtype))
    yield y
    tiling.reduce_scatter_rows(term.rows, y, term.tile_count(), group)


class _Dequantised:
    def __init__(self, x: Tensor, scales: Tensor, x_dtype: int | None, scales_dtype: int | None) -> None:
        checks.dimensions("x", x, 2, 3)
        self.m, self.hidden = math.prod(x.shape[:-1]), x.shape[-1]
        self._scale_format = checks.typed("scales", scales, (FP32, E8M0), scales_dtype)
        is_mx = self._scale_format is E8M0
        self._element = checks.typed("x", x, checks.FP8 if is_mx else (INT8, *checks.BYTE_FLOATS), x_dtype)
        self._block = MX_BLOCK if is_mx else _FP32_SCALE_BLOCK
        pair = (2,) if is_mx else ()
        blocks = tiling.ceil_div(self.hidden, self._block * math.prod(pair))
        checks.shaped("scales", scales, (*x.shape[:-1], blocks, *pair))
        checks.documented(self.m > 0, "x cannot be empty")
        checks.documented_range("H", self.hidden, 1024, 8192)
        checks.documented(self.hidden % 128 == 0, f"H must be a multiple of 128, not {self.hidden}")
        self._x, self._scales = x, scales

    def tile_count(self) -> int:
        return tiling.tile_count(self.m, 1, self.hidden)

    def rows(self, rows: tiling.Rows) -> Tensor:
        values, scales = (
            element.decode(tiling.movable(stored).flatten(0, self._x.dim() - 2)[rows]).float()
            for element, stored in ((self._element, self._x), (self._scale_format, self._scales))
        )
        return values * spread(scales.flatten(1), 1, self._block, self.hidden)


def _sum_dtype(reduce_op: str, output_dtype: int | None) -> torch.dtype:
    checks.one_of("reduce_op", reduce_op, "sum")
    chosen = torch.bfloat16 if output_dtype is None else output_dtype
    return checks.named_format("output_dtype", chosen, checks.WIDE_FLOATS).stored
