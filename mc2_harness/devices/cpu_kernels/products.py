"""One rank's matmul in each quantisation mode, computed a tile of rows at a time.

Building a product checks shapes and dtypes and reads no values, so the meta kernels build them too.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from mc2_harness.devices.cpu_kernels import tiling
from mc2_harness.devices.cpu_kernels.checks import (
    WIDE_FLOATS,
    dimensions,
    documented,
    require,
    shaped,
    typed,
)
from mc2_harness.tensors.formats import BF16, FP32, INT32, Format

# Sums of this many int8 products stay within 2^24, where fp32 is exact.
_EXACT_INT8_DEPTH = 1024


class Product:
    """x1 @ x2 + bias, accumulated in fp32 (integers: in int32). The leading axes of x1 count as rows."""

    def __init__(self, x1: Tensor, x2: Tensor, formats: tuple[Format, Format], bias: Tensor | None) -> None:
        require(x1.dim() >= 2, f"x1 must have at least 2 axes, not {x1.dim()}")
        dimensions("x2", x2, 2)
        self.x1, self.x2, self.bias = x1, x2, bias
        self.x1_format, self.x2_format = formats
        self.x2_transposed = x2.stride(0) == 1 and x2.stride(1) == x2.shape[0]
        self.m = math.prod(x1.shape[:-1])
        self.k = x1.shape[-1] * _values_per_element(self.x1_format)
        # A 4-bit weight is packed along its contiguous axis.
        packing = _values_per_element(self.x2_format)
        x2_k = x2.shape[0] * (packing if self.x2_transposed else 1)
        self.n = x2.shape[1] * (1 if self.x2_transposed else packing)
        require(self.k == x2_k, f"x1 has k={self.k} but x2 has k={x2_k}")
        documented(x1.is_contiguous(), "x1 must be contiguous")
        if bias is not None:
            shaped("bias", bias, (self.n,))

    def new_output(self, dtype: torch.dtype) -> Tensor:
        return self.x1.new_empty((*self.x1.shape[:-1], self.n), dtype=dtype)

    def tile_count(self, ranks_gathered: int = 1) -> int:
        return tiling.tile_count(ranks_gathered * self.m, self.k, self.n)

    @cached_property
    def x1_rows(self) -> Tensor:
        return tiling.movable(self.x1).flatten(0, -2)

    @cached_property
    def row_scales(self) -> Tensor:
        """The fp32 scales that belong to each row of x1 and travel with it: (m, any number)."""
        return torch.empty(self.m, 0)

    def rows(self, rows: tiling.Rows) -> Tensor:
        """Some rows of this rank's own product, in fp32."""
        return self.multiply(self.x1_rows[rows], self.row_scales[rows])

    def fill(self, y: Tensor) -> None:
        for rows in tiling.split(self.m, self.tile_count()):
            y.view(self.m, self.n)[rows] = self.rows(rows)

    def multiply(self, x1_rows: Tensor, row_scales: Tensor) -> Tensor:
        """The fp32 product of any rank's rows, as stored, with this rank's weight."""
        left = self._scale_x1(self.x1_format.decode(x1_rows).float(), row_scales)
        sums = left.new_zeros(
            len(left), self.n, dtype=torch.float32 if self.x1_format.is_float else torch.int32
        )
        # The weight is widened a panel at a time. Even widths keep 4-bit pairs together.
        width = 2 * max(1, tiling.ELEMENTS_PER_TILE // max(1, 2 * self.k))
        for start in range(0, self.n, width):
            columns = slice(start, start + width)
            panel = self._scale_x2(self._x2_columns(columns).float(), columns)
            if self.x1_format.is_float:
                sums[:, columns] = left @ panel
            else:
                for depth in tiling.split(self.k, tiling.ceil_div(self.k, _EXACT_INT8_DEPTH)):
                    sums[:, columns] += (left[:, depth] @ panel[depth]).int()
        return self._finish(sums, row_scales)

    def _x2_columns(self, columns: slice) -> Tensor:
        if self.x2_transposed:
            return self.x2_format.decode(self.x2.t()[columns]).t()
        packing = _values_per_element(self.x2_format)
        return self.x2_format.decode(self.x2[:, columns.start // packing : columns.stop // packing])

    def _scale_x1(self, values: Tensor, row_scales: Tensor) -> Tensor:
        return values

    def _scale_x2(self, values: Tensor, columns: slice) -> Tensor:
        return values

    def _finish(self, sums: Tensor, row_scales: Tensor) -> Tensor:
        return self._add_bias(sums.float())

    def _add_bias(self, sums: Tensor) -> Tensor:
        if self.bias is None:
            return sums
        return (sums if self.bias.dtype == INT32.stored else sums.float()).add_(self.bias)

    def check_bias(self, legal: Sequence[Format]) -> None:
        if self.bias is not None:
            typed("bias", self.bias, legal)


def plain_product(x1: Tensor, x2: Tensor, bias: Tensor | None = None, *, fp32_bias: bool = False) -> Product:
    """Both operands and the bias have one dtype. With `fp32_bias`, an fp32 bias is legal too."""
    element = typed("x1", x1, WIDE_FLOATS)
    documented(element is not FP32, "x1 must be fp16 or bf16")
    product = Product(x1, x2, (element, typed("x2", x2, (element,))), bias)
    product.check_bias((element, FP32) if fp32_bias else (element,))
    return product


def expert_product(x1: Tensor, x2: Tensor, bias: Tensor | None) -> Product:
    """A plain product as the grouped and batched operators take it: bf16 goes with an fp32 bias."""
    product = plain_product(x1, x2, bias, fp32_bias=True)
    if bias is not None:
        wanted = FP32 if product.x1_format is BF16 else product.x1_format
        documented(
            bias.dtype == wanted.stored, f"bias must be {wanted.name} with {product.x1_format.name} inputs"
        )
    return product


def _values_per_element(element: Format) -> int:
    return 2 if element.bits == 4 else 1
