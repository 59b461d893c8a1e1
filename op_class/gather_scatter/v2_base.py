"""What AllGatherMatmulV2 and MatmulReduceScatterV2 share: their columns and their product."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import Field, PrivateAttr
from torch import Tensor

from mc2_harness import Operator
from mc2_harness.cases.columns import Dtype, Integer, OneOf, Switch
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.saved_form import Argument
from mc2_harness.op_interface.space import Point
from mc2_harness.tensors.formats import FORMATS, FP16, INT32, PACKED_SCALE, Format
from mc2_harness.tensors.specs import Role, TensorSpec
from op_class.common import HALF, PLAIN, MatmulOp, require, world_sizes
from op_class.gather_scatter.v2_cases import E1M2_INPUTS
from op_class.parts.modes import folded, unfolded
from op_class.parts.named_tensors import (
    SpareDtype,
    SpareRange,
    SpareShape,
    TensorCells,
    named_cells,
    require_dtype,
)
from op_class.parts.quant_formats import (
    BYTE_FLOATS,
    FP4,
    SCALE_DTYPES,
    column_scale_shapes,
    operand_range,
    weight_scale_range,
    with_even_packed_axes,
)
from op_class.parts.saved_forms import (
    NULL,
    integers,
    tensors,
)
from op_class.parts.scaling import (
    BLOCK_SCALINGS,
    SCALING_LIMITS,
    BlockScaling,
    GroupSize,
    MxScaling,
    PerBlockScaling,
    Scaling,
)


class TwoScaleOp(MatmulOp):
    chips: ClassVar = {"910B": world_sizes(2, 8), "910C": world_sizes(2, 8), "910D": world_sizes(2, 64)}
    limits: ClassVar[Sequence[Limit]] = (
        *MatmulOp.limits,
        *SCALING_LIMITS,
        Limit(
            "with fp16 or bf16 inputs, the output has the same dtype",
            lambda op: op.is_quantised or op.output_format is op.x1.format,
        ),
        Limit(
            "with a packed x2scale, the output is fp16",
            lambda op: (
                not op.is_quantised
                or op.scaling.x2_scale.format is not PACKED_SCALE
                or op.output_format is FP16
            ),
        ),
        Limit(
            "integer inputs take an x2scale of [1,N], and give fp16 or bf16",
            lambda op: (
                op.x1.format.is_float or (op.outdtype in HALF and op.x2scale_shape == (1, op.x2.shape[1]))
            ),
        ),
        Limit("int4 needs an even N", lambda op: op.x1.format.name != "int4" or op.x2.shape[1] % 2 == 0),
        Limit("integer inputs are not supported", lambda op: op.x1.format.is_float, ["910D"]),
        Limit("block_size is 0", lambda op: not op.block_size, ["910D"]),
    )

    group_size: GroupSize = -1
    is_bias: Switch = Field(False, description="Add the bias (the third input) on every rank.")
    x1scale_shape: SpareShape = Field(
        None,
        description="Per tensor: [1]. Per block: [ceil(M/128),ceil(K/128)]. MX: [M,ceil(K/64),2]. Integer "
        "inputs also allow [M,1] or an empty cell. fp16 and bf16 inputs have no scales.",
    )
    x1scale_dtype: SpareDtype = Field(None, description="fp32, or fp8_e8m0 for MX.")
    x1scale_range: SpareRange = Field(
        (-1, 1), description="(low, high) of the scale. With MX, the tool computes the scale from the data."
    )
    x2scale_shape: SpareShape = Field(
        None,
        description="Per tensor: [1]. Per block: [ceil(K/128),ceil(N/128)], with the axes swapped if "
        "is_trans_b is 1. MX: [N,ceil(K/64),2]. Integer inputs also allow [1,N].",
    )
    x2scale_dtype: SpareDtype = Field(None, description="fp32, fp8_e8m0 for MX, or int64 for a packed scale.")
    x2scale_range: SpareRange = Field(
        (-1, 1), description="(low, high) of the scale. With MX, the tool computes the scale from the data."
    )
    outdtype: Annotated[Dtype, OneOf(*PLAIN)] | None = Field(
        None,
        description="The output's dtype. With fp16 or bf16 inputs, it equals the input dtype and may be "
        "empty.",
    )
    per_block_flag: Switch = Field(
        False, description="The scales have one value for each block of x1 and x2."
    )
    block_size: Integer = Field(0, description="The tool passes this value to the operator unchanged.")

    _bias_moved: bool = PrivateAttr(False)
    _scales_apart: bool = PrivateAttr(False)

    @classmethod
    def first_declarations(cls) -> dict[str, Any]:
        modes = (*cls.options["mode"], E1M2_INPUTS.point["mode"])
        return super().first_declarations() | {"options": {**cls.options, "mode": modes}}

    @property
    def bias(self) -> TensorSpec | None:
        return self.listed(2, "bias", Role.ADDEND) if self.is_bias else None

    @property
    def is_quantised(self) -> bool:
        return self.x1.format.bits <= 8

    @cached_property
    def scaling(self) -> Scaling:
        if not self.is_quantised:
            return Scaling(self.x1, self.x2)
        first, second = TensorCells.of(self, "x1scale"), TensorCells.of(self, "x2scale")
        if first.dtype == MxScaling.scale_dtype:
            return MxScaling(self.x1, self.x2, x1_cells=first, x2_cells=second, group_size=self.group_size)
        if self.per_block_flag:
            return PerBlockScaling(
                self.x1, self.x2, x1_cells=first, x2_cells=second, group_size=self.group_size
            )
        return Scaling(self.x1, self.x2, first if self.x1.format.is_float or first.shape else None, second)

    @property
    def scales_sums(self) -> bool:
        """Whether there are scales, and they multiply the finished sums."""
        return self.is_quantised and not self.scaling.blocking

    @property
    def per_tensor(self) -> bool:
        return self.scales_sums and self.x1scale_shape == (1,)

    @property
    def output_format(self) -> Format:
        require(
            bool(self.outdtype) or not self.is_quantised, "outdtype", "quantised inputs need an output dtype"
        )
        return FORMATS[self.outdtype] if self.outdtype else self.x1.format

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        yield from (*super().inputs(rank), *self.scaling.inputs())

    def check_dtypes(self) -> None:
        if not self.is_quantised:
            super().check_dtypes()
            return
        self.scaling.check_operands(("int8", "int4", *BYTE_FLOATS, *FP4), self.bias, ("fp32", "int32", *HALF))
        _ = self.output_format
        if isinstance(self.scaling, BlockScaling):
            self.scaling.check_scales()
        else:
            self._check_scales()

    def _check_scales(self) -> None:
        scaling = self.scaling
        assert scaling.x2_cells and scaling.x2_scale
        if scaling.x1_cells and scaling.x1_scale:
            per_token = [] if self.x1.format.is_float else [(scaling.rows, 1)]
            hint = ". Blocks need per_block_flag, or an x1scale_dtype of fp8_e8m0"
            scaling.x1_cells.require_shape((1,), *per_token, hint=hint)
            require_dtype(scaling.x1_scale, ["fp32"])
        require_dtype(scaling.x2_scale, SCALE_DTYPES)
        if self.per_tensor:
            scaling.x2_cells.require_shape((1,), hint=" with an x1scale of [1]")
            require_dtype(scaling.x2_scale, ["fp32"], hint=" with an x1scale of [1]")
        else:
            scaling.x2_cells.require_shape(*column_scale_shapes(self.x2.shape[1]).values())

    def other_readings(self) -> Iterator[tuple[str, Operator]]:
        if self.per_tensor:
            yield "scale", self._read(bias_moved=False, scales_apart=True)
        if self.bias and self.scales_sums:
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
        keywords = self.scaling.keywords("x1_scale", "x2_scale")
        keywords |= {name: tensor for name, tensor in tensors.items() if tensor is not None}
        if isinstance(self.scaling, MxScaling):
            keywords["x2_scale"] = self.scaling.x2_scale_argument(x.x2scale)
        if self.output_format is not self.x1.format:
            keywords["y_dtype"] = self.output_format.stored
        return keywords | ({"block_size": self.block_size} if self.block_size else {})

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        choices = with_even_packed_axes(unfolded(point))
        m, k, n, dtype = choices["m"], choices["k"], choices["n"], choices["dtype"]
        is_plain = dtype in PLAIN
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
        if scaling := BLOCK_SCALINGS.get(choices["blocking"]):
            return cells | scaling.cells(("x1scale", "x2scale"), (m, k), (k, n), choices)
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
            **self.scaling.choices(),
            "bias": self.is_bias,
            "per_tensor": self.per_tensor,
        }
        if self.output_format is not self.x1.format:
            choices["out"] = self.output_format.name
        if self.scales_sums and not self.per_tensor:
            choices |= {"scale": self.x2scale_dtype, "pertoken": bool(self.scaling.x1_scale)}
        return choices

    def c_inputs(self, collective: list[Argument], chip: str | None) -> list[Argument]:
        """The arguments of the C symbol, up to its outputs."""
        mode = Argument("text", "ai_cpu" if chip == "910D" else "aiv")
        scales = [*tensors("x1scale", "x2scale"), NULL, *integers(self.block_size or 0)]
        return [
            *tensors("x1", "x2", "bias"),
            *scales,
            *collective,
            *integers(self.scaling.packed_block),
            mode,
        ]
