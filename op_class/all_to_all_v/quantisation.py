"""The scales of the quantised all-to-all-v operators: one for each tensor, or MX."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor

from mc2_harness.cases.columns import Dtypes, Integer, OneOf, Ranges, Shapes
from mc2_harness.devices.communicators import Group
from mc2_harness.golden.quantised_cascade import in_row_major_order
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Index, Inputs, Outputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.saved_form import Argument, SavedForm
from mc2_harness.tensors.formats import E8M0, FORMATS, MX_BLOCK
from mc2_harness.tensors.specs import Role, TensorSpec
from op_class.all_to_all_v.base import RoutedMatmul
from op_class.common import HALF, require
from op_class.parts.modes import Mode, rounded_up
from op_class.parts.named_tensors import SpareInteger, dtype_codes, require_dtype
from op_class.parts.quant_formats import (
    BYTE_FLOATS,
    E4M3,
    E5M2,
    FP4,
    FP8,
    MX,
    PER_TENSOR,
    operand_range,
    require_whole_bytes,
)
from op_class.parts.saved_forms import NULL, integers, tensors
from op_class.parts.scaling import MxScaling, pack_sizes

OPERANDS = ("gmm_x", "gmm_weight", "mm_x", "mm_weight")
MODES = (
    Mode.of(dtype="hif8"),
    Mode.of(dtype=E4M3, dtype2=E5M2, blocking="mx"),
    Mode.of(dtype=FP4[0], blocking="mx"),
)
LIMITS = (
    Limit("mode 1 supports only hif8", lambda op: op.scales.is_mx or op.gmm_x.format.name == "hif8"),
    Limit("fp4_e1m2 is not supported", lambda op: all(each.format.name != FP4[1] for each in op.operands(0))),
    Limit(
        "with fp4, H and H2 are not 2",
        lambda op: all(each.format.bits > 4 or each.shape[-1] != 2 for each in op.operands(0)[::2]),
    ),
)
C_TENSORS = [
    *tensors("gmm_x", "gmm_weight", "gmm_x_scale", "gmm_weight_scale"),
    *(NULL, NULL),
    *tensors("mm_x", "mm_weight", "mm_x_scale", "mm_weight_scale"),
]

OutputDtypes = Annotated[
    Dtypes, Field(description="The dtypes of out and mm_out, in this order. Each is fp16 or bf16.")
]
ScaleShapes = Annotated[
    Shapes,
    Field(
        description="The shapes of the scales of gmm_x, gmm_weight, mm_x and mm_weight. Each is [1]. With "
        "MX, the tool computes the shapes from the inputs."
    ),
]
ScaleDtypes = Annotated[
    Dtypes, Field(description="Write fp32 for each scale. MX scales are always fp8_e8m0.")
]
ScaleRanges = Annotated[
    Ranges,
    Field(description="(low, high) of each scale. With MX, the tool computes the scales from the data."),
]
QuantMode = Annotated[
    Integer, OneOf(PER_TENSOR, MX), Field(description="1: one scale for the tensor. 6: MX.")
]
SharedMode = Annotated[
    SpareInteger, Field(description="For the shared expert. If given, it must equal gmmx_quant_mode.")
]


@dataclass(frozen=True, eq=False)
class Scales:
    """Of one case."""

    op: RoutedMatmul
    modes: dict[str, int | None]
    """By column, in the order of OPERANDS."""
    shapes: Sequence[tuple[int, ...]]
    dtypes: Sequence[str]
    ranges: Sequence[tuple[float, float]]
    group_size: int | None

    @classmethod
    def of(cls, op: Any, mode_columns: Sequence[str]) -> "Scales":
        modes = {column: getattr(op, column) for column in mode_columns}
        return cls(
            op, modes, op.input_scales_shape, op.input_scales_dtype, op.input_scales_range, op.group_size
        )

    @property
    def mode(self) -> int:
        return next(iter(self.modes.values())) or 0

    @property
    def is_mx(self) -> bool:
        return self.mode == MX

    @property
    def packed_block(self) -> int:
        return pack_sizes(MxScaling.usual_block) if self.is_mx else 0

    @property
    def c_modes(self) -> list[Argument]:
        return integers(self.mode, self.mode, *[self.mode * self.op.mm_out_flag] * 2)

    def out(self, index: int) -> str:
        """The dtype of out or of mm_out."""
        dtypes = self.op.output_tensor_dtype
        is_half = len(dtypes) > index and dtypes[index] in HALF
        require(is_half, "output_tensor_dtype", f"entry {index + 1} must be fp16 or bf16")
        return dtypes[index]

    def inputs(self, rank: int, is_x_scale_shared: bool) -> Iterator[TensorSpec]:
        operands = self.op.operands(rank)
        yield from operands
        for index, operand in enumerate(operands):
            shared = is_x_scale_shared and not index
            yield _mx_scale(operand) if self.is_mx else self._tensor_scale(index, operand, shared)

    def _tensor_scale(self, index: int, operand: TensorSpec, shared: bool) -> TensorSpec:
        name, is_weight = f"{operand.name}_scale", operand.role is Role.RIGHT
        for part, cell in (("shape", self.shapes), ("dtype", self.dtypes), ("range", self.ranges)):
            require(
                index < len(cell),
                f"input_scales_{part}",
                f"{name} is entry {index + 1}, but it has {len(cell)}",
            )
        shape, number_format = self.shapes[index], FORMATS[self.dtypes[index]]
        require(
            bool(shape) and number_format is not E8M0,
            "input_scales_shape",
            f"in mode 1, {name} is [1] of fp32",
        )
        return TensorSpec(
            name, Role.SCALE, shape, number_format, self.ranges[index], weight=is_weight, shared=shared
        )

    def check(self) -> None:
        operands, column = self.op.operands(0), "input_tensor_dtype"
        for name, mode in list(self.modes.items())[: len(operands)]:
            require(mode in (None, self.mode), name, f"found {mode}, but gmm_x has mode {self.mode}")
        require_dtype(
            operands[0], (*FP8, *FP4) if self.is_mx else BYTE_FLOATS, column, f" in mode {self.mode}"
        )
        x = operands[0].format.name
        for operand in operands:
            require_dtype(operand, FP8 if x in FP8 else [x], column, f" with a gmm_x of {x}")
            require_whole_bytes(operand)
        for index in range(len(operands) // 2):
            self.out(index)
        if self.is_mx:
            is_usual = self.group_size in (-1, 0, self.packed_block)
            require(is_usual, "group_size", f"MX needs {MxScaling.usual_block}, which is {self.packed_block}")
            return
        for scale in list(self.inputs(0, False))[len(operands) :]:
            require_dtype(scale, ["fp32"], "input_scales_dtype")
            require(
                scale.shape == (1,),
                "input_scales_shape",
                f"{scale.name} is {list(scale.shape)}, expected [1]",
            )

    def experts_output(
        self, rows: Value, scale: Value, ends: Index, x: Inputs[Value], ops: SmallOps
    ) -> Value:
        scales = {"left_scale": scale, "right_scale": x.gmm_weight_scale}
        return ops.grouped_quant_matmul(rows, x.gmm_weight, ends, self.out(0), **scales)

    def shared_output(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        if not self.op.mm_out_flag:
            return {}
        scales = {"left_scale": x.mm_x_scale, "right_scale": x.mm_weight_scale}
        return {"mm_out": ops.quant_matmul(x.mm_x, x.mm_weight, self.out(1), **scales)}

    @cached_property
    def keywords(self) -> dict[str, object]:
        """Despite their defaults, the entries demand these."""
        operands = {
            spec.name: spec for spec in (self.op.gmm_x, self.op.gmm_weight, *self.op.shared_expert(0))
        }
        keywords: dict[str, object] = {f"{name}_quant_mode": self.mode for name in operands}
        keywords |= dtype_codes(**operands)
        if self.is_mx:
            keywords |= {f"{name}_scale_dtype": E8M0.code for name in operands}
            keywords["group_size"] = list(MxScaling.usual_block)
        return keywords | ({"mm_y_dtype": FORMATS[self.out(1)].stored} if self.op.mm_out_flag else {})

    def call(self, kernel: Any, x: Inputs[Tensor], group: Group, **more: object) -> tuple[Tensor, ...]:
        """A transposed weight and its scale are both passed as views."""
        given = x.given(*OPERANDS, *(f"{name}_scale" for name in OPERANDS)) | x.prepared[1]
        first = [given.pop(name) for name in ("gmm_x", "gmm_weight", "gmm_x_scale", "gmm_weight_scale")]
        last = *x.prepared[0], FORMATS[self.out(0)].stored
        return tuple(kernel(*first, group.hcom, group.size, *last, **given, **self.keywords, **more))

    def prepared(self, x: Inputs[Tensor], rank: int) -> tuple[object, dict[str, Tensor]]:
        """The counts, and the MX scales of weights that are not transposed, which must lie as those do."""
        return self.op.counts(rank), {name: in_row_major_order(x[name]) for name in self.straight_scales}

    @property
    def straight_scales(self) -> list[str]:
        weights = self.op.gmm_weight, *self.op.shared_expert(0)[1:]
        return [f"{each.name}_scale" for each in weights if self.is_mx and not each.transposed]

    def form(self, plain: SavedForm, arguments: list[Argument]) -> SavedForm:
        """The plain operator's files and C++ golden, with another call."""
        laid_out = [
            each._replace(type="dense") if each.value in self.straight_scales else each for each in arguments
        ]
        return replace(plain, arguments=laid_out)

    def choices(self) -> dict[str, Any]:
        x, weight = self.op.gmm_x.format.name, self.op.gmm_weight.format.name
        return {"dtype2": weight != x and weight, "blocking": self.is_mx and "mx", "out": self.out(0)}


def _mx_scale(operand: TensorSpec) -> TensorSpec:
    """A weight's is always drawn as [..., N, H/64, 2]."""
    is_weight = operand.role is Role.RIGHT
    require(len(operand.shape) > 1, "input_tensor_shape", f"{operand.name} has too few axes")
    shape, axis = list(operand.shape), -2 if is_weight else -1
    shape[axis] = 2 * ceil(shape[axis] / (2 * MX_BLOCK))
    return TensorSpec(
        f"{operand.name}_scale",
        Role.SCALE,
        tuple(shape),
        E8M0,
        (1, 2),
        transposed=is_weight,
        weight=is_weight,
        applies_to=operand.name,
        block=(MX_BLOCK, 1) if is_weight else (1, MX_BLOCK),
    )


def completed(choices: dict[str, Any]) -> dict[str, Any]:
    """fp4 is packed along H."""
    if choices["dtype"] not in FP4:
        return choices
    depths = {name: rounded_up(max(choices[name], 4), 2) for name in ("k", "k2")}
    return choices | depths | {"transposed": True, "shared_transposed": True}


def cells_for(choices: dict[str, Any], mode_columns: Sequence[str]) -> dict[str, object]:
    pair, ranges = (
        [choices["dtype"], choices["dtype2"] or choices["dtype"]],
        [operand_range(choices["dtype"])] * 2,
    )
    cells: dict[str, object] = {
        "input_tensor_dtype": [*pair, "int64", "int64", *pair],
        "input_tensor_range": [*ranges, [], [], *ranges],
        "output_tensor_dtype": [choices["out"]] * 2,
        **dict.fromkeys(mode_columns, MX if choices["blocking"] else PER_TENSOR),
    }
    if choices["blocking"]:
        return cells
    return cells | {
        "input_scales_shape": [[1]] * 4,
        "input_scales_dtype": ["fp32"] * 4,
        "input_scales_range": [(0.5, 2), (0.05, 0.2)] * 2,
    }
