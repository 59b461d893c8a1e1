"""How scales apply to a product of two quantised operands. An operator picks one of these from its cells."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, prod
from typing import Annotated, Any, ClassVar

from pydantic import Field
from torch import Tensor

from mc2_harness import ColumnError
from mc2_harness.op_interface.limits import Limit
from mc2_harness.tensors.formats import E8M0, MX_BLOCK
from mc2_harness.tensors.specs import Role, TensorSpec, swapped
from op_class.common import A2_A3, require
from op_class.parts.named_tensors import SpareInteger, TensorCells, dtype_codes, named_cells, require_dtype
from op_class.parts.quant_formats import BYTE_FLOATS, FP4, FP8, require_whole_bytes, weight_scale_range

Shape = tuple[int, ...]

GroupSize = Annotated[
    SpareInteger,
    Field(
        description="The block sizes of the scales, as `M*2**32 + N*2**16 + K`. Use 549764202624 for "
        "per-block scales, and 4295032864 for MX. With -1, the tool chooses the value that fits "
        "the scales."
    ),
]
# Both operands come from the same one of these.
_KINDS = (("int8",), ("int4",), FP8, ("hif8",), FP4)
_SHIFTS = (32, 16, 0)


def pack_sizes(sizes: Shape) -> int:
    return sum(size << shift for size, shift in zip(sizes, _SHIFTS, strict=True))


@dataclass(frozen=True)
class Scaling:
    """The scales multiply the finished sums: one for the tensor, for each row or for each column."""

    x1: TensorSpec
    x2: TensorSpec
    x1_cells: TensorCells | None = None
    """Of x1's scale. None if it has no scale."""
    x2_cells: TensorCells | None = None

    blocking: ClassVar[str | None] = None

    @property
    def x1_scale(self) -> TensorSpec | None:
        return self.x1_cells.spec(Role.SCALE) if self.x1_cells else None

    @property
    def x2_scale(self) -> TensorSpec | None:
        return self.x2_cells.spec(Role.SCALE, weight=True) if self.x2_cells else None

    @property
    def rows(self) -> int:
        return prod(self.x1.shape[:-1])

    @property
    def packed_block(self) -> int:
        """The group size that the C symbols take."""
        return 0

    def inputs(self) -> Iterator[TensorSpec]:
        yield from filter(None, (self.x1_scale, self.x2_scale))

    def check_operands(
        self, legal: tuple[str, ...], bias: TensorSpec | None, integer_biases: tuple[str, ...]
    ) -> None:
        """`legal` are x1's dtypes, and `integer_biases` the bias's when x1 is an integer."""
        column, x1 = "input_tensor_dtype", self.x1.format
        require_dtype(self.x1, legal, column)
        kind = next(kind for kind in _KINDS if x1.name in kind)
        require_dtype(self.x2, kind, column, f" with an x1 of {x1.name}")
        if bias:
            require_dtype(bias, ("fp32",) if x1.is_float else integer_biases, column, f" with {x1.name}")
        require(x1.name not in FP4 or self.blocking == "mx", column, f"{x1.name} needs MX scales (fp8_e8m0)")
        require_whole_bytes(self.x1)
        require_whole_bytes(self.x2)

    def keywords(self, first: str, second: str) -> dict[str, object]:
        """What tells a kernel the formats and the blocks. Its scale arguments have these two names."""
        return dtype_codes(x1=self.x1, x2=self.x2, **{first: self.x1_scale, second: self.x2_scale})

    def choices(self) -> dict[str, Any]:
        x1, x2 = self.x1.format.name, self.x2.format.name
        return {"dtype": x1, "dtype2": x2 if x2 != x1 else None, "blocking": self.blocking}


@dataclass(frozen=True, kw_only=True)
class BlockScaling(Scaling, ABC):
    """Each block of x1 and of x2 has a scale, which applies before the sum over K."""

    x1_cells: TensorCells
    x2_cells: TensorCells
    group_size: int | None

    usual_block: ClassVar[Shape]
    """Rows, columns and depth of the part of the product that has one scale from each operand."""
    scale_dtype: ClassVar[str]
    operand_dtypes: ClassVar[tuple[str, ...]]
    label: ClassVar[str]

    @staticmethod
    @abstractmethod
    def scale_shapes(block: Shape, x1: Shape, x2: Shape, transposed: bool) -> tuple[list[Shape], Shape]:
        """The stored shapes of x1's scale, with the usual one first, and the stored shape of x2's."""

    @cached_property
    def block(self) -> Shape:
        """A size of 0 becomes the usual one. A kernel can derive it only if the blocks divide their axis."""
        packed = self.group_size
        if packed is None or not -1 <= packed < 2**48:
            raise ColumnError("group_size", "expected -1 or three packed sizes")
        sizes = (max(packed, 0) >> shift & 0xFFFF for shift in _SHIFTS)
        return tuple(size or usual for size, usual in zip(sizes, self.usual_block, strict=True))

    @property
    def packed_block(self) -> int:
        return pack_sizes(self.block)

    def check_scales(self) -> None:
        hint = f" with {self.label} scales"
        require_dtype(self.x1, self.operand_dtypes, "input_tensor_dtype", hint)
        self.check_block()
        for side, (cells, scale) in enumerate(
            zip((self.x1_cells, self.x2_cells), self.inputs(), strict=True)
        ):
            require_dtype(scale, [self.scale_dtype], hint=hint)
            cells.require_shape(*self._legal_shapes(side), hint=f" for blocks of {self.block}")

    def check_block(self) -> None:
        """Raises ColumnError if the blocks cannot have this size."""

    def keywords(self, first: str, second: str) -> dict[str, object]:
        return super().keywords(first, second) | {"group_sizes": list(self.block)}

    @classmethod
    def cells(
        cls, names: tuple[str, str], x1: Shape, x2: Shape, choices: dict[str, Any]
    ) -> dict[str, object]:
        """The cells of the two scales with these names, for operands of these logical shapes."""
        (first, *_), second = cls.scale_shapes(cls.usual_block, x1, x2, choices["transposed"])
        return {
            **named_cells(names[0], first, cls.scale_dtype, (0.5, 2)),
            **named_cells(names[1], second, cls.scale_dtype, weight_scale_range(choices["dtype"])),
            "group_size": pack_sizes(cls.usual_block),
        }

    def _legal_shapes(self, side: int) -> list[Shape]:
        if len(self.x1.shape) < 2 or len(self.x2.shape) != 2:
            return []
        first, second = self.scale_shapes(self.block, self.x1.shape, self.x2.shape, self.x2.transposed)
        return [second] if side else first

    def _tied(self, scale: TensorSpec, side: int, block: Shape | None = None) -> TensorSpec:
        """The scale, tied to its operand. One that does not fit is not, so that a DFX scene can draw it."""
        operand, cells = (self.x2, self.x2_cells) if side else (self.x1, self.x1_cells)
        if (scale.format is E8M0) != (self.scale_dtype == E8M0.name) or cells.shape not in self._legal_shapes(
            side
        ):
            return scale
        height, width, depth = block or self.block
        return replace(scale, applies_to=operand.name, block=(depth, width) if side else (height, depth))


class PerBlockScaling(BlockScaling):
    blocking = "per_block"
    usual_block = (128, 128, 128)
    scale_dtype = "fp32"
    operand_dtypes = BYTE_FLOATS
    label = "per-block"

    @staticmethod
    def scale_shapes(block: Shape, x1: Shape, x2: Shape, transposed: bool) -> tuple[list[Shape], Shape]:
        (*batch, m, k), (height, width, depth) = x1, block
        second = (ceil(x2[0] / depth), ceil(x2[1] / width))
        return [(*batch, ceil(m / height), ceil(k / depth))], swapped(second) if transposed else second

    @property
    def x1_scale(self) -> TensorSpec:
        return self._tied(self.x1_cells.spec(Role.SCALE), 0)

    @property
    def x2_scale(self) -> TensorSpec:
        return self._tied(self.x2_cells.spec(Role.SCALE, self.x2.transposed, weight=True), 1)


class MxScaling(BlockScaling):
    blocking = "mx"
    usual_block = (1, 1, MX_BLOCK)
    scale_dtype = E8M0.name
    operand_dtypes = (*FP8, *FP4)
    label = "MX"

    @staticmethod
    def scale_shapes(block: Shape, x1: Shape, x2: Shape, transposed: bool) -> tuple[list[Shape], Shape]:
        *batch, m, k = x1
        pairs = ceil(k / (2 * MX_BLOCK)), 2
        # With the first shape, all batches share one batch's scales.
        first: list[Shape] = [(m, *pairs), (*batch, m, *pairs), (prod(batch) * m, *pairs)]
        return first, (x2[1], ceil(x2[0] / (2 * MX_BLOCK)), 2)

    @property
    def x1_scale(self) -> TensorSpec:
        spec, batches = self.x1_cells.spec(Role.SCALE), self.x1.shape[:-1]
        if len(batches) == 2 and batches[0] > 1 and spec.shape[:-1] == (self.rows,):
            spec = replace(spec, shape=(*batches, spec.shape[-1]))
        return self._tied(spec, 0, self.usual_block)

    @property
    def x2_scale(self) -> TensorSpec:
        cells = self.x2_cells
        if cells.shape in (legal := self._legal_shapes(1)):
            cells = replace(cells, shape=legal[0])
        return self._tied(cells.spec(Role.SCALE, transposed=True, weight=True), 1, self.usual_block)

    def x2_scale_argument(self, scale: Tensor) -> Tensor:
        """It is always drawn as [N,K/64,2], but CANN wants it to lie as x2 does."""
        return scale if self.x2.transposed else scale.contiguous()

    def _legal_shapes(self, side: int) -> list[Shape]:
        shapes = super()._legal_shapes(side)
        if side and not self.x2.transposed:
            shapes += [(blocks, n, pair) for n, blocks, pair in shapes]
        return shapes

    def check_block(self) -> None:
        usual = self.usual_block
        message = f"it means {self.block}, but MX needs {usual}, which is {pack_sizes(usual)}"
        require(self.block == usual, "group_size", message)


BLOCK_SCALINGS: dict[str, type[BlockScaling]] = {"per_block": PerBlockScaling, "mx": MxScaling}

# For an operator that has `x1`, `x2`, `bias` and `scaling`.
SCALING_LIMITS = (
    Limit(
        "torch_npu takes a 4-bit x2 only with is_trans_b",
        lambda op: op.x2.format.bits != 4 or op.x2.transposed,
    ),
    Limit(
        "fp4_e1m2 is not supported",
        lambda op: "fp4_e1m2" not in (op.x1.format.name, op.x2.format.name),
        late=True,
    ),
    Limit(
        f"per-block scales cover {PerBlockScaling.usual_block}",
        lambda op: op.scaling.blocking != "per_block" or op.scaling.block == op.scaling.usual_block,
    ),
    Limit(
        "per-block scales cannot be used with a bias",
        lambda op: op.scaling.blocking != "per_block" or not op.bias,
    ),
    Limit(
        "8-bit and 4-bit floats are not supported",
        lambda op: not op.x1.format.is_float or op.x1.format.bits > 8,
        A2_A3,
    ),
)
