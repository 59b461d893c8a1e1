"""Quantised products: scaled after the sum, scaled by blocks, or quantised in the weight only."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mc2_harness.devices.cpu_kernels.checks import (
    BYTE_FLOATS,
    FP8,
    HALF,
    MAX_AXIS,
    absent,
    dimensions,
    documented,
    documented_range,
    given,
    has_shape,
    require,
    shaped,
    typed,
)
from mc2_harness.devices.cpu_kernels.products import Product
from mc2_harness.devices.cpu_kernels.tiling import ceil_div
from mc2_harness.tensors.formats import (
    BF16,
    E1M2,
    E2M1,
    E4M3,
    E8M0,
    FP32,
    HIF8,
    INT4,
    INT8,
    INT32,
    INT64,
    MX_BLOCK,
    PACKED_SCALE,
    Format,
)

_FP4 = (E2M1, E1M2)
_FAMILIES = (FP8, _FP4, (HIF8,), (INT8,), (INT4,))
"""The two operands come from one of these."""
_DOCUMENTED_BLOCK = 128


@dataclass(frozen=True)
class GivenTensor:
    """A tensor argument, with the name that messages give it and the dtype code that goes with it."""

    name: str
    tensor: Tensor | None
    code: int | None = None

    def needed(self) -> Tensor:
        return given(self.name, self.tensor, "with quantised inputs")

    def typed(self, *legal: Format) -> Format:
        tensor = self.needed()
        # A graph carries the packed scale as uint64, which old torch lacks.
        packed = str(tensor.dtype) == "torch.uint64"
        return typed(self.name, tensor.view(torch.int64) if packed else tensor, legal, self.code)


@dataclass(frozen=True)
class Operands:
    x1: GivenTensor
    x2: GivenTensor
    x1_scale: GivenTensor
    x2_scale: GivenTensor
    bias: Tensor | None
    group_sizes: list[int] | None = None
    routed: bool = False
    """Whether they are those of experts, which may have no rows and take fp4 in either layout."""

    def formats(self) -> tuple[Format, Format]:
        first = self.x1.typed(*(element for family in _FAMILIES for element in family))
        return first, self.x2.typed(*next(family for family in _FAMILIES if first in family))

    def product(self, *, float_bias_first: bool, truncate_scale: bool = False) -> Product:
        """The product in the mode that the scales select. See ScaledProduct for the options."""
        sizes = self.group_sizes or [0, 0, 0]
        legal = len(sizes) == 3 and all(0 <= size <= MAX_AXIS for size in sizes)
        require(legal, f"group_sizes must be three sizes in [0, {MAX_AXIS}], not {sizes}")
        element = self.formats()[0]
        if self.x2_scale.typed(FP32, BF16, INT64, E8M0) is E8M0:
            return MxProduct(self, sizes)
        require(element not in _FP4, f"{element.name} inputs need fp8_e8m0 scales")
        row_scale = self.x1_scale.tensor
        if row_scale is not None and row_scale.dim() > 1 and (element.is_float or any(sizes)):
            return PerBlockProduct(self, sizes)
        documented(not any(sizes), "group_sizes belongs to per-block and MX scales")
        return ScaledProduct(self, float_bias_first, truncate_scale)


class _QuantisedProduct(Product):
    def __init__(self, operands: Operands) -> None:
        super().__init__(operands.x1.needed(), operands.x2.needed(), operands.formats(), operands.bias)
        self.x1_scale, self.x2_scale = operands.x1_scale, operands.x2_scale
        documented(operands.routed or self.m * self.k * self.n > 0, "quantised inputs cannot be empty")


class ScaledProduct(_QuantisedProduct):
    """Per-tensor, per-channel and per-token scales, applied to the finished sums.

    An int32 bias is added before the scales, and so is a float one with `float_bias_first`.
    With `truncate_scale`, the two per-tensor scales are multiplied and cut to a packed scale's precision.
    """

    def __init__(self, operands: Operands, float_bias_first: bool, truncate_scale: bool) -> None:
        super().__init__(operands)
        self._truncate_scale = truncate_scale
        self._bias_first = float_bias_first or (self.bias is not None and self.bias.dtype == INT32.stored)
        self.check_bias((FP32,) if self.x1_format.is_float else (INT32, FP32, *HALF))
        shaped(self.x2_scale.name, self.x2_scale.needed(), (1,), (self.n,), (1, self.n))
        if self.x1_scale.tensor is not None:
            self.x1_scale.typed(FP32)
            shaped(self.x1_scale.name, self.x1_scale.tensor, (1,), (self.m,), (self.m, 1))

    @cached_property
    def row_scales(self) -> Tensor:
        if self.x1_scale.tensor is None or self._truncate_scale:
            return torch.empty(self.m, 0)
        return self.x1_scale.tensor.reshape(-1, 1).expand(self.m, 1)

    @cached_property
    def _column_scales(self) -> Tensor:
        stored = self.x2_scale.needed()
        scales = stored.float() if stored.is_floating_point() else PACKED_SCALE.decode(stored)
        return PACKED_SCALE.round(scales * self.x1_scale.needed()) if self._truncate_scale else scales

    def _finish(self, sums: Tensor, row_scales: Tensor) -> Tensor:
        scaled = (self._add_bias(sums) if self._bias_first else sums).float().mul_(self._column_scales)
        if row_scales.shape[1]:
            scaled.mul_(row_scales)
        return scaled if self._bias_first else self._add_bias(scaled)


class _BlockProduct(_QuantisedProduct):
    """Scales that change along k, so the operands are dequantised before the sum. The bias comes last."""

    _depth: int

    @cached_property
    def _column_scales(self) -> Tensor:
        """(blocks along k, n)"""
        raise NotImplementedError

    def _scale_x1(self, values: Tensor, row_scales: Tensor) -> Tensor:
        return values * spread(row_scales, 1, self._depth, self.k)

    def _scale_x2(self, values: Tensor, columns: slice) -> Tensor:
        return values * spread(self._column_scales[:, columns], 0, self._depth, self.k)


class PerBlockProduct(_BlockProduct):
    def __init__(self, operands: Operands, sizes: list[int]) -> None:
        super().__init__(operands)
        require(
            self.x1_format in BYTE_FLOATS, f"per-block scales need 8-bit floats, not {self.x1_format.name}"
        )
        self.check_bias((FP32,))
        documented(self.bias is None, "per-block scales take no bias")
        for scale, axes in ((self.x1_scale, self.x1.dim()), (self.x2_scale, 2)):
            scale.typed(FP32)
            dimensions(scale.name, scale.needed(), axes)
        first, second, rows = self.x1_scale.needed(), self.x2_scale.needed(), self.x1.shape[-2]
        self._height = sizes[0] or _derived_block(rows, first.shape[-2])
        self._width = sizes[1] or _derived_block(self.n, second.shape[1])
        self._depth = sizes[2] or _derived_block(self.k, second.shape[0])
        layers = ceil_div(self.k, self._depth)
        shaped(self.x1_scale.name, first, (*self.x1.shape[:-2], ceil_div(rows, self._height), layers))
        shaped(self.x2_scale.name, second, (layers, ceil_div(self.n, self._width)))
        usual = self._height == self._width == self._depth == _DOCUMENTED_BLOCK
        documented(usual, f"per-block group_sizes must all be {_DOCUMENTED_BLOCK}")

    @cached_property
    def row_scales(self) -> Tensor:
        return spread(self.x1_scale.needed(), -2, self._height, self.x1.shape[-2]).flatten(0, -2)

    @cached_property
    def _column_scales(self) -> Tensor:
        return spread(self.x2_scale.needed(), 1, self._width, self.n)


class MxProduct(_BlockProduct):
    _depth = MX_BLOCK

    def __init__(self, operands: Operands, sizes: list[int]) -> None:
        super().__init__(operands)
        require(self.x1_format in FP8 + _FP4, f"MX scales need fp8 or fp4 inputs, not {self.x1_format.name}")
        usual = all(size in (0, wanted) for size, wanted in zip(sizes, (1, 1, MX_BLOCK), strict=True))
        require(usual, f"MX group_sizes must be [1, 1, {MX_BLOCK}], not {sizes}")
        self.check_bias((FP32,))
        self.x1_scale.typed(E8M0)
        pairs = ceil_div(self.k, 2 * MX_BLOCK)
        # The last form gives one batch's scales to every batch.
        leading = ((self.m,), self.x1.shape[:-1], self.x1.shape[-2:-1])
        shaped(self.x1_scale.name, self.x1_scale.needed(), *((*rows, pairs, 2) for rows in leading))
        shaped(self.x2_scale.name, self.x2_scale.needed(), (pairs, self.n, 2))
        documented(
            operands.routed or self.x2_transposed or self.x1_format in FP8, "fp4 needs a transposed x2"
        )
        documented(E1M2 not in (self.x1_format, self.x2_format), "fp4_e1m2 is not taken")

    @cached_property
    def row_scales(self) -> Tensor:
        scales = E8M0.decode(self.x1_scale.needed()).float().flatten(-2).flatten(0, -2)
        return scales.repeat(self.m // max(1, len(scales)), 1)

    @cached_property
    def _column_scales(self) -> Tensor:
        return E8M0.decode(self.x2_scale.needed()).float().transpose(1, 2).flatten(0, 1)


class AntiquantProduct(Product):
    """x1 @ ((x2 + offset) * scale) + bias. The dequantised weight is rounded to x1's dtype."""

    def __init__(
        self,
        x1: Tensor,
        x2: GivenTensor,
        bias: Tensor | None,
        scale: Tensor | None,
        offset: Tensor | None,
        group_size: int,
    ) -> None:
        element = typed("x1", x1, HALF)
        super().__init__(x1, x2.needed(), (element, x2.typed(INT8, INT4, E4M3, HIF8)), bias)
        scale = given("antiquant_scale", scale, "with a quantised weight")
        typed("antiquant_scale", scale, (element,))
        require(group_size >= 0, f"antiquant_group_size cannot be {group_size}")
        if group_size:
            shaped("antiquant_scale", scale, (ceil_div(self.k, group_size), self.n))
            legal = group_size % 32 == 0 and group_size < self.k
            documented(legal, f"antiquant_group_size must be a multiple of 32 below k, not {group_size}")
        else:
            shaped("antiquant_scale", scale, (1,), (1, 1), (self.n,), (1, self.n))
        if self.x2_format.is_float:
            absent(f"with an {self.x2_format.name} weight", antiquant_offset=offset)
            per_channel = has_shape(scale, (self.n,)) or has_shape(scale, (1, self.n))
            documented(per_channel, f"an {self.x2_format.name} weight needs per-channel scales")
        if offset is not None:
            typed("antiquant_offset", offset, (element,))
            shaped("antiquant_offset", offset, scale.shape)
        documented_range("k", self.k, 0, MAX_AXIS)
        documented_range("n", self.n, 0, MAX_AXIS)
        self._scale, self._offset, self._group_size = scale, offset, group_size

    def _scale_x2(self, values: Tensor, columns: slice) -> Tensor:
        if self._offset is not None:
            values = values + self._per_element(self._offset, columns)
        return (values * self._per_element(self._scale, columns)).to(self.x1.dtype).float()

    def _per_element(self, factors: Tensor, columns: slice) -> Tensor:
        panel = torch.atleast_2d(factors).expand(-1, self.n)[:, columns].float()
        return spread(panel, 0, self._group_size, self.k) if self._group_size else panel


def spread(scales: Tensor, axis: int, block: int, size: int) -> Tensor:
    """Repeats each scale over its block. The last block may be short, and padding is dropped."""
    return scales.index_select(axis, torch.arange(size) // block)


def _derived_block(size: int, blocks: int) -> int:
    exact = 0 < blocks <= size and size % blocks == 0
    require(exact, f"group_sizes is needed, as {blocks} scales do not divide a size of {size}")
    return size // blocks
