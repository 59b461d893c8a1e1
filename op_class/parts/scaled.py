"""Products of two quantised operands, each with its scales."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from math import ceil, prod
from typing import Any, ClassVar

from pydantic import Field

from mc2_harness.cases.columns import Columns
from mc2_harness.tensors.formats import E8M0, MX_BLOCK
from mc2_harness.tensors.specs import Role, TensorSpec, swapped
from op_class.common import MatmulOp, require
from op_class.parts.modes import rounded_up
from op_class.parts.named_tensors import (
    SpareInteger,
    dtype_codes,
    named,
    named_cells,
    require_dtype,
    require_shape,
)

FP8 = ("fp8_e4m3fn", "fp8_e5m2")
BYTE_FLOATS = (*FP8, "hif8")
FP4 = ("fp4_e2m1", "fp4_e1m2")
# The two operands come from one of these.
_FAMILIES = (("int8",), ("int4",), FP8, ("hif8",), FP4)
# Rows, columns and depth of the part of the product that has one scale from either side.
USUAL_BLOCKS = {"per_block": (128, 128, 128), "mx": (1, 1, MX_BLOCK)}
SCALE_DTYPES = ("fp32", "bf16", "uint64")
SCALE_FORMS = ("channel", "row", "tensor")
_SHIFTS = (32, 16, 0)


def pack_sizes(sizes: tuple[int, ...]) -> int:
    return sum(size << shift for size, shift in zip(sizes, _SHIFTS, strict=True))


def operand_range(dtype: str) -> tuple[int, int]:
    return {"int8": (-128, 128), "int4": (-9, 8)}.get(dtype, (-4, 4))


def weight_scale_range(dtype: str) -> tuple[float, float]:
    """Keeps the longest product of `operand_range` within fp16."""
    return (0.0002, 0.001) if dtype == "int8" else (0.05, 0.2)


def column_scale_shapes(n: int) -> dict[str, tuple[int, ...]]:
    return dict(zip(SCALE_FORMS, ((n,), (1, n), (1,)), strict=True))


def form_of(shape: tuple[int, ...] | None, n: int) -> str:
    return next((form for form, legal in column_scale_shapes(n).items() if shape == legal), "tensor")


def require_whole_bytes(spec: TensorSpec) -> None:
    length = spec.stored_shape[-1]
    message = f"{spec.name} is {spec.format.name}, two to a byte, so its last axis must be even, not {length}"
    require(spec.format.bits != 4 or length % 2 == 0, "input_tensor_shape", message)


class GroupSizeColumn(Columns):
    group_size: SpareInteger = Field(
        -1,
        description="Block sizes as M*2**32 + N*2**16 + K: 549764202624 per block, 4295032864 for MX. "
        "-1: those, or none.",
    )


class ScaledOp(MatmulOp):
    scale_names: ClassVar[tuple[str, str]]
    """Of x1's scale and x2's."""

    @property
    @abstractmethod
    def blocking(self) -> str | None:
        """A key of USUAL_BLOCKS, or None if the scales apply to the finished sums."""

    @property
    @abstractmethod
    def has_scales(self) -> tuple[bool, bool]: ...

    @property
    def rows(self) -> int:
        return prod(self.x1.shape[:-1])

    @cached_property
    def block(self) -> tuple[int, ...]:
        """A kernel can derive a size of 0 only where the blocks divide their axis, so none is left to it."""
        if not self.blocking:
            return ()
        packed = dict(self)["group_size"]
        require(
            packed is not None and -1 <= packed < 2**48, "group_size", "expected -1 or three packed sizes"
        )
        sizes = (max(packed, 0) >> shift & 0xFFFF for shift in _SHIFTS)
        return tuple(size or usual for size, usual in zip(sizes, USUAL_BLOCKS[self.blocking], strict=True))

    @property
    def packed_block(self) -> int:
        return pack_sizes(self.block) if self.blocking else 0

    @cached_property
    def x1_scale(self) -> TensorSpec | None:
        if not self.has_scales[0]:
            return None
        spec = named(self, self.scale_names[0], Role.SCALE)
        if self.blocking == "mx" and len(self.x1.shape) == 3 and spec.shape[:-1] == (self.rows,):
            batches = self.x1.shape[:-1]
            spec = replace(spec, shape=(*batches, spec.shape[-1])) if batches[0] > 1 else spec
        return self._with_block(spec, self.x1, 0)

    @cached_property
    def x2_scale(self) -> TensorSpec | None:
        if not self.has_scales[1]:
            return None
        transposed = self.blocking == "mx" or (self.blocking is not None and self.is_trans_b)
        return self._with_block(
            named(self, self.scale_names[1], Role.SCALE, transposed, weight=True), self.x2, 1
        )

    def _with_block(self, scale: TensorSpec, operand: TensorSpec, side: int) -> TensorSpec:
        """Scales that do not fit their operand stay loose, so that a DFX scene can still draw them."""
        if not self.blocking or (scale.format is E8M0) != (self.blocking == "mx"):
            return scale
        if dict(self)[f"{scale.name}_shape"] not in self._block_scale_shapes(side):
            return scale
        height, width, depth = USUAL_BLOCKS["mx"] if self.blocking == "mx" else self.block
        return replace(scale, applies_to=operand.name, block=(depth, width) if side else (height, depth))

    def _block_scale_shapes(self, side: int) -> list[tuple[int, ...]]:
        """As their cells write them."""
        if len(self.x1.shape) < 2 or len(self.x2.shape) != 2:
            return []
        *batch, m, k = self.x1.shape
        if side:
            k, n = self.x2.shape
            return [block_scale_shapes(self.blocking, self.block, (m, k, n), self.is_trans_b)[1]]
        shape = block_scale_shapes(self.blocking, self.block, (m, k, 1), False)[0]
        # In the first of these, one batch's scales serve every batch.
        return (
            [shape, (*batch, *shape), (self.rows, *shape[1:])]
            if self.blocking == "mx"
            else [(*batch, *shape)]
        )

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        yield from filter(None, (*super().inputs(rank), self.x1_scale, self.x2_scale))

    def check_operands(self, legal: tuple[str, ...], integer_biases: tuple[str, ...]) -> None:
        column, x1 = "input_tensor_dtype", self.x1.format
        require_dtype(self.x1, legal, column)
        family = next(family for family in _FAMILIES if x1.name in family)
        require_dtype(self.x2, family, column, f" with an x1 of {x1.name}")
        if self.bias:
            require_dtype(self.bias, ("fp32",) if x1.is_float else integer_biases, column, f" with {x1.name}")
        require(x1.name not in FP4 or self.blocking == "mx", column, f"{x1.name} needs MX scales (fp8_e8m0)")
        require_whole_bytes(self.x1)
        require_whole_bytes(self.x2)

    def check_block_scales(self) -> None:
        is_mx = self.blocking == "mx"
        hint = " with MX scales" if is_mx else " with per-block scales"
        require_dtype(self.x1, (*FP8, *FP4) if is_mx else BYTE_FLOATS, "input_tensor_dtype", hint)
        usual = pack_sizes(USUAL_BLOCKS["mx"])
        message = f"it means {self.block}, but MX needs (1, 1, 32), which is {usual}"
        require(not is_mx or pack_sizes(self.block) == usual, "group_size", message)
        for side, scale in enumerate(filter(None, (self.x1_scale, self.x2_scale))):
            require_dtype(scale, ["fp8_e8m0" if is_mx else "fp32"], hint=hint)
            require_shape(
                self, scale.name, *self._block_scale_shapes(side), hint=f" for blocks of {self.block}"
            )

    def scale_keywords(self, first: str, second: str) -> dict[str, object]:
        """What tells a kernel the formats and the blocks. Its scale arguments have these names."""
        codes = dtype_codes(x1=self.x1, x2=self.x2, **{first: self.x1_scale, second: self.x2_scale})
        return codes | ({"group_sizes": list(self.block)} if self.blocking else {})

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        if self.blocking == "per_block" and self.block != USUAL_BLOCKS["per_block"]:
            yield f"per-block scales cover (128, 128, 128), not {self.block}"
        if self.blocking == "per_block" and self.bias:
            yield "per-block scales take no bias"
        if self.blocking == "mx" and not self.is_trans_b:
            yield "MX scales need is_trans_b"
        if self.x2.format.bits == 4 and not self.is_trans_b:
            yield f"torch_npu takes an {self.x2.format.name} x2 only with is_trans_b"

    @classmethod
    def block_cells(cls, choices: dict[str, Any]) -> dict[str, object]:
        blocking, sizes = choices["blocking"], (choices["m"], choices["k"], choices["n"])
        first, second = block_scale_shapes(blocking, USUAL_BLOCKS[blocking], sizes, choices["transposed"])
        dtype = "fp8_e8m0" if blocking == "mx" else "fp32"
        if blocking == "per_block" and choices["batch"]:
            first = (choices["batch"], *first)
        return {
            **named_cells(cls.scale_names[0], first, dtype, (0.5, 2)),
            **named_cells(cls.scale_names[1], second, dtype, weight_scale_range(choices["dtype"])),
            "group_size": pack_sizes(USUAL_BLOCKS[blocking]),
        }

    def operand_choices(self) -> dict[str, Any]:
        x1, x2 = self.x1.format.name, self.x2.format.name
        return {"dtype": x1, "dtype2": x2 if x2 != x1 else None, "blocking": self.blocking}


def fit_packed_axes(choices: dict[str, Any]) -> None:
    """Makes even the sizes along which 4-bit operands may be packed."""
    if choices["dtype"] in ("int4", *FP4):
        choices.update(k=rounded_up(choices["k"], 2), n=rounded_up(choices["n"], 2))


def block_scale_shapes(
    blocking: str | None, block: tuple[int, ...], sizes: tuple[int, int, int], transposed: bool
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of x1's scales and x2's, as they are stored."""
    (m, k, n), (height, width, depth) = sizes, block
    if blocking == "mx":
        pairs = ceil(k / (2 * MX_BLOCK))
        return (m, pairs, 2), (n, pairs, 2)
    second = (ceil(k / depth), ceil(n / width))
    return (ceil(m / height), ceil(k / depth)), swapped(second) if transposed else second
