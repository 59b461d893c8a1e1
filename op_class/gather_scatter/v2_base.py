"""What AllGatherMatmulV2 and MatmulReduceScatterV2 share: their columns, their modes and their product."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import Field, PrivateAttr
from torch import Tensor

from mc2_harness.cases.columns import Dtype, Integer, OneOf, Switch
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Value
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.saved_form import Argument
from mc2_harness.op_interface.space import Example, Point
from mc2_harness.tensors.formats import FORMATS, FP16, FP32, INT32, PACKED_SCALE, Format
from mc2_harness.tensors.specs import Role, TensorSpec
from op_class.common import HALF, PLAIN, require, world_sizes
from op_class.parts.modes import OFF_OFF_ON_ON, OFF_ON, Mode, folded, unfolded
from op_class.parts.named_tensors import (
    SpareDtype,
    SpareRange,
    SpareShape,
    named_cells,
    require_dtype,
    require_shape,
)
from op_class.parts.saved_forms import (
    NULL,
    integers,
    tensors,
)
from op_class.parts.scaled import (
    BYTE_FLOATS,
    FP4,
    FP8,
    SCALE_DTYPES,
    GroupSizeColumn,
    ScaledOp,
    column_scale_shapes,
    fit_packed_axes,
    operand_range,
    weight_scale_range,
)

_PAIRS = {"dtype": (*BYTE_FLOATS, *FP8), "dtype2": (None, None, None, *FP8[::-1])}
_VARIED = {"bias": OFF_ON, "transposed": OFF_OFF_ON_ON}
HALF_MODES = Mode.cycling(dtype=(*HALF, *HALF[::-1]), **_VARIED)
FLOAT_MODES = (
    *Mode.cycling(**_PAIRS, out=PLAIN, per_tensor=True, bias=OFF_ON[::-1], transposed=OFF_OFF_ON_ON),
    *Mode.cycling(**_PAIRS, out=PLAIN[::-1], blocking="per_block", transposed=OFF_ON),
    *Mode.cycling(
        dtype=(*FP8, *FP8, *FP4),
        dtype2=(None, None, *FP8[::-1], None, None),
        out=PLAIN,
        blocking="mx",
        bias=OFF_ON,
        transposed=True,
    ),
)
INT8_CHOICES = {
    "out": ("fp16", "bf16", "fp16", "bf16"),
    "scale": ("fp32", "fp32", "int64", "fp32"),
    "pertoken": (True, False, False, True),
    "transposed": OFF_OFF_ON_ON,
}
MX = Mode.of(dtype=FP8[0], out="bf16", blocking="mx", transposed=True)
PER_BLOCK = Mode.of(dtype=FP8[0], out="bf16", blocking="per_block", transposed=True)
PER_TENSOR = Mode.of(dtype=FP8[0], out="fp32", per_tensor=True, bias=True)
W8A8 = Mode.of(dtype="int8", out="bf16", scale="fp32", pertoken=True, transposed=True)
SMALL = {"m": 48, "k": 258, "n": 130}
EXAMPLES = (
    Example("inf_nan", SMALL, {"input_tensor_range": [("inf", "nan"), (-1, 1), (-1, 1)]}),
    Example("positive", SMALL | {"mode": PER_TENSOR}, {"input_tensor_range": [(0, 10)] * 3}),
    Example("mx_tail", SMALL | {"mode": MX, "k": 304}, {"group_size": -1}),
)
ILLEGAL = (
    Example("k_below_256", SMALL | {"k": 128}),
    Example("k_differs", SMALL, {"input_tensor_shape": [[48, 256], [512, 130], [130]]}),
    Example("dtypes_differ", SMALL, {"input_tensor_dtype": ["fp16", "bf16", "fp16"]}),
    Example("short_scale", SMALL | {"mode": W8A8}, {"x2scale_shape": [1, 64]}),
    Example("per_block_bias", SMALL | {"mode": PER_BLOCK}, {"is_bias": True}),
    Example("short_mx_scale", SMALL | {"mode": MX}, {"x2scale_shape": [130, 4, 2]}),
)


class TwoScaleOp(GroupSizeColumn, ScaledOp):
    chips: ClassVar = {"910B": world_sizes(2, 8), "910C": world_sizes(2, 8), "910D": world_sizes(2, 64)}
    scale_names = ("x1scale", "x2scale")

    is_bias: Switch = Field(False, description="Add the bias, the third input, on every rank.")
    x1scale_shape: SpareShape = Field(
        None,
        description="Per tensor [1]; per block [ceil(M/128),ceil(K/128)]; MX [M,ceil(K/64),2]; with integers "
        "also [M,1] or empty. Half-precision inputs have no scales.",
    )
    x1scale_dtype: SpareDtype = Field(None, description="fp32, or fp8_e8m0 for MX.")
    x1scale_range: SpareRange = Field((-1, 1), description="(low, high). MX scales come from the data.")
    x2scale_shape: SpareShape = Field(
        None,
        description="Per tensor [1]; per block [ceil(K/128),ceil(N/128)], swapped with is_trans_b; "
        "MX [N,ceil(K/64),2]; with integers also [1,N].",
    )
    x2scale_dtype: SpareDtype = Field(None, description="fp32, fp8_e8m0 for MX, or int64 for a packed scale.")
    x2scale_range: SpareRange = Field((-1, 1), description="(low, high). MX scales come from the data.")
    outdtype: Annotated[Dtype, OneOf(*PLAIN)] | None = Field(
        None, description="The output's dtype. With half-precision inputs it is theirs, and may be empty."
    )
    per_block_flag: Switch = Field(False, description="The scales cover blocks of x1 and x2.")
    block_size: Integer = Field(0, description="Handed to the operator unchanged.")

    _bias_moved: bool = PrivateAttr(False)
    _scales_apart: bool = PrivateAttr(False)

    @property
    def bias(self) -> TensorSpec | None:
        return self.listed(2, "bias", Role.ADDEND) if self.is_bias else None

    @property
    def is_quantised(self) -> bool:
        return self.x1.format.bits <= 8

    @property
    def blocking(self) -> str | None:
        if not self.is_quantised:
            return None
        return "mx" if self.x1scale_dtype == "fp8_e8m0" else "per_block" if self.per_block_flag else None

    @property
    def per_tensor(self) -> bool:
        return self.is_quantised and not self.blocking and self.x1scale_shape == (1,)

    @property
    def has_scales(self) -> tuple[bool, bool]:
        return self.is_quantised and (self.x1.format.is_float or bool(self.x1scale_shape)), self.is_quantised

    @property
    def output_format(self) -> Format:
        require(
            bool(self.outdtype) or not self.is_quantised, "outdtype", "quantised inputs need an output dtype"
        )
        return FORMATS[self.outdtype] if self.outdtype else self.x1.format

    def check_dtypes(self) -> None:
        if not self.is_quantised:
            super().check_dtypes()
            return
        self.check_operands(("int8", "int4", *BYTE_FLOATS, *FP4), ("fp32", "int32", *HALF))
        _ = self.output_format
        if self.blocking:
            self.check_block_scales()
            return
        assert self.x2_scale is not None
        if self.x1_scale:
            per_token = [] if self.x1.format.is_float else [(self.rows, 1)]
            hint = ". Blocks need per_block_flag, or an x1scale_dtype of fp8_e8m0"
            require_shape(self, "x1scale", (1,), *per_token, hint=hint)
            require_dtype(self.x1_scale, ["fp32"])
        require_dtype(self.x2_scale, SCALE_DTYPES)
        if self.per_tensor:
            require_shape(self, "x2scale", (1,), hint=" beside an x1scale of [1]")
            require_dtype(self.x2_scale, ["fp32"], hint=" beside an x1scale of [1]")
        else:
            require_shape(self, "x2scale", *column_scale_shapes(self.x2.shape[1]).values())

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        out = self.output_format
        if not self.is_quantised and out is not self.x1.format:
            yield f"{self.x1.format.name} inputs give {self.x1.format.name}, not {out.name}"
        if self.x2_scale and self.x2_scale.format is PACKED_SCALE and out is not FP16:
            yield f"a packed x2scale gives fp16, not {out.name}"
        if not self.x1.format.is_float and (out is FP32 or self.x2scale_shape != (1, self.x2.shape[1])):
            yield "integer inputs take an x2scale of [1,N], and give fp16 or bf16"
        if self.x1.format.name == "int4" and self.x2.shape[1] % 2:
            yield "int4 needs an even N"

    def runs_on(self, chip: str) -> bool:
        if self.x2.format.bits == 4 and not self.is_trans_b:
            return False
        return not self.is_quantised or self.x1.format.is_float == (chip == "910D")

    def other_readings(self) -> Iterator[tuple[str, Operator]]:
        if self.per_tensor:
            yield "scale", self._read(bias_moved=False, scales_apart=True)
        if self.bias and self.is_quantised and not self.blocking:
            yield "bias", self._read(bias_moved=True, scales_apart=False)
        if self.bias and self.per_tensor:
            yield "bias", self._read(bias_moved=True, scales_apart=True)

    def _read(self, bias_moved: bool, scales_apart: bool) -> Operator:
        other = self.model_copy()
        other._bias_moved, other._scales_apart = bias_moved, scales_apart
        return other

    def product(self, x: Inputs[Value], ops: SmallOps, left: Value, left_scale: Value | None) -> Value:
        """left @ x2 with the scales and the bias."""
        bias, out = x.get("bias"), self.output_format
        if not self.is_quantised:
            total = ops.add(ops.matmul(left, x.x2), bias)
            return total if out is left.format else ops.cast(total, out)
        right_scale = x.x2scale
        if left_scale and self.per_tensor and not self._scales_apart:
            right_scale, left_scale = ops.scale_product(left_scale, right_scale), None
        is_scaled = self.per_tensor or (bias is not None and bias.format is INT32)
        before, after = (bias, None) if is_scaled != self._bias_moved else (None, bias)
        scaled = ops.quant_matmul(
            left, x.x2, out, left_scale=left_scale, right_scale=right_scale, bias=before
        )
        return ops.add(scaled, after)

    def keywords(self, x: Inputs[Tensor]) -> dict[str, object]:
        tensors = {"bias": x.get("bias"), "x1_scale": x.get("x1scale"), "x2_scale": x.get("x2scale")}
        keywords = self.scale_keywords("x1_scale", "x2_scale")
        keywords |= {name: tensor for name, tensor in tensors.items() if tensor is not None}
        if self.output_format is not self.x1.format:
            keywords["y_dtype"] = self.output_format.stored
        return keywords | ({"block_size": self.block_size} if self.block_size else {})

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        choices = unfolded(point)
        fit_packed_axes(choices)
        m, n, dtype = choices["m"], choices["n"], choices["dtype"]
        is_plain = dtype in PLAIN
        k = choices["k"]
        cells: dict[str, object] = {
            "input_tensor_shape": [[m, k], [n, k] if choices["transposed"] else [k, n], [n]],
            "input_tensor_dtype": [dtype, choices["dtype2"] or dtype, dtype if is_plain else "fp32"],
            "input_tensor_range": [(-1, 1)] * 3 if is_plain else [operand_range(dtype)] * 2 + [(-10, 10)],
            "is_trans_b": bool(choices["transposed"]),
            "is_bias": bool(choices["bias"]),
            "outdtype": choices["out"] or dtype,
            "per_block_flag": choices["blocking"] == "per_block",
            "group_size": -1,
            "block_size": 0,
        }
        if choices["blocking"]:
            return cells | cls.block_cells(choices)
        first = [m, 1] if choices["pertoken"] else [1] if choices["per_tensor"] else []
        second = [] if is_plain else [1] if choices["per_tensor"] else [1, n]
        return cells | {
            **named_cells("x1scale", first, "fp32", (0.5, 2)),
            **named_cells("x2scale", second, choices["scale"] or "fp32", weight_scale_range(dtype)),
        }

    def point(self) -> Point:
        return folded(type(self), self.choices())

    def choices(self) -> dict[str, Any]:
        choices = {
            **super().point(),
            **self.operand_choices(),
            "bias": self.is_bias,
            "per_tensor": self.per_tensor,
        }
        if self.output_format is not self.x1.format:
            choices["out"] = self.output_format.name
        if self.is_quantised and not self.blocking and not self.per_tensor:
            choices |= {"scale": self.x2scale_dtype, "pertoken": bool(self.x1_scale)}
        return choices

    def c_inputs(self, collective: list[Argument], chip: str | None) -> list[Argument]:
        """The arguments of the C symbol, up to its outputs."""
        mode = Argument("text", "ai_cpu" if chip == "910D" else "aiv")
        scales = [*tensors("x1scale", "x2scale"), NULL, *integers(self.block_size or 0)]
        return [*tensors("x1", "x2", "bias"), *scales, *collective, *integers(self.packed_block), mode]
