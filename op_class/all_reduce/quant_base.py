"""What the four versions of QuantMatmulAllReduce share. Each chooses its scaling and its communication."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import ceil
from typing import Any, ClassVar

from pydantic import Field
from torch import Tensor

from mc2_harness import ColumnError
from mc2_harness.cases.columns import Switch
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.space import Size
from mc2_harness.tensors.formats import BF16, FORMATS, FP16, MX_BLOCK, PACKED_SCALE, Format
from mc2_harness.tensors.specs import HostInputs, Role, TensorSpec
from op_class.all_reduce.base import AllReduceOp
from op_class.all_reduce.columns import (
    IsX3,
    X3Dtype,
    X3Range,
    X3Shape,
    x3_cells_for,
)
from op_class.all_reduce.communication import Communication, Fp8Communication
from op_class.common import HALF, PLAIN, IsNz, require
from op_class.parts.named_tensors import (
    SpareDtype,
    SpareRange,
    SpareShape,
    TensorCells,
    named_cells,
    require_dtype,
)
from op_class.parts.quant_formats import (
    SCALE_DTYPES,
    column_scale_shapes,
    form_of,
    operand_range,
    weight_scale_range,
    with_even_packed_axes,
)
from op_class.parts.scaling import (
    SCALING_LIMITS,
    BlockScaling,
    MxScaling,
    Scaling,
)

_LONGEST_AXIS = 65535


class QuantAllReduceOp(AllReduceOp):
    operands: ClassVar[tuple[str, ...]] = ("int8",)
    sizes: ClassVar = {"m": Size(), "k": Size(1, _LONGEST_AXIS), "n": Size()}
    limits: ClassVar[Sequence[Limit]] = (
        *AllReduceOp.limits,
        *SCALING_LIMITS,
        Limit(
            f"an N above {_LONGEST_AXIS} needs is_trans_b",
            lambda op: op.x2.shape[1] <= _LONGEST_AXIS or op.is_trans_b,
        ),
        Limit("x1 and x2 have one dtype", lambda op: op.x1.format is op.x2.format),
        Limit(
            f"fp4 needs an even number of blocks of {MX_BLOCK} along K",
            lambda op: op.x1.format.bits != 4 or ceil(op.x2.shape[0] / MX_BLOCK) % 2 == 0,
        ),
        Limit(
            "a packed dequant_scale cannot be used with a pertoken_scale",
            lambda op: op.scaling.x2_scale.format is not PACKED_SCALE or not op.scaling.x1_scale,
        ),
        Limit(
            "a dequant_scale of fp32 needs a pertoken_scale",
            lambda op: op.dequant_scale_dtype != "fp32" or op.scaling.x1_scale,
        ),
        Limit(
            "with int8 inputs, torch_npu returns bf16 if dequant_scale is bf16, and fp16 otherwise",
            lambda op: op.x1.format.is_float or op.output_format is op._int8_output,
        ),
        Limit(
            "the two commquant scales have the same number of axes",
            lambda op: len({len(scale.shape) for scale in op.communication.scales}) < 2,
            ["910B"],
            late=True,
        ),
    )

    is_x3: IsX3 = False
    x3_shape: X3Shape = None
    x3_dtype: X3Dtype = None
    x3_range: X3Range = (-1, 1)
    is_nz: IsNz = False
    is_dequant_scale: Switch = Field(
        True, description="Pass x2's scale to the operator. Every legal case needs this scale."
    )
    dequant_scale_shape: SpareShape = Field(None, description="The shape of x2's scale: [N], [1,N] or [1].")
    dequant_scale_dtype: SpareDtype = Field(
        None,
        description="int64 and uint64 mean a packed scale. With int8 inputs, a bf16 scale gives a bf16 "
        "output.",
    )
    dequant_scale_range: SpareRange = Field((-1, 1), description="(low, high) of x2's scale.")

    @cached_property
    def x2(self) -> TensorSpec:
        return self.listed(1, "x2", Role.RIGHT, self.is_trans_b, nz=self.is_nz)

    @property
    def x3_cells(self) -> TensorCells | None:
        return TensorCells.of(self, "x3") if self.is_x3 else None

    @cached_property
    def scaling(self) -> Scaling:
        return self.sum_scaling(pertoken=False)

    @cached_property
    def communication(self) -> Communication:
        return Communication()

    def sum_scaling(self, pertoken: bool) -> Scaling:
        """The dequant_scale, and the pertoken_scale if it is wanted, applied to the finished sums."""
        rows = TensorCells.of(self, "pertoken_scale") if pertoken else None
        columns = TensorCells.of(self, "dequant_scale") if self.is_dequant_scale else None
        return Scaling(self.x1, self.x2, rows, columns)

    @property
    def per_tile(self) -> bool:
        return isinstance(self.communication, Fp8Communication)

    @property
    def probe_deviation(self) -> float:
        return self.communication.probe_deviation

    @property
    def output_format(self) -> Format:
        if self.x1.format.is_float:
            require(self.x3_dtype is not None, "x3_dtype", "expected the output's dtype, even without x3")
            return FORMATS[str(self.x3_dtype)]
        scales = self.communication.scales
        return scales[0].format if scales else self._int8_output

    @property
    def _int8_output(self) -> Format:
        return BF16 if self.dequant_scale_dtype == "bf16" else FP16

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        yield from (*super().inputs(rank), *self.scaling.inputs(), *self.communication.scales)

    def check_dtypes(self) -> None:
        self.scaling.check_operands(self.operands, self.bias, ("int32",))
        out = self.output_format
        column = "x3_dtype" if self.x1.format.is_float else "commquant_scale1_dtype"
        legal = HALF if self.communication.scales else PLAIN
        require(out.name in legal, column, f"it makes the output {out.name}, expected {' or '.join(legal)}")
        if isinstance(self.scaling, BlockScaling):
            self.scaling.check_scales()
        else:
            self._check_scales()
        self.communication.check(self.inputs(0), out, self.x2.shape[1])

    def _check_scales(self) -> None:
        scaling = self.scaling
        if not (scaling.x2_cells and scaling.x2_scale):
            raise ColumnError("is_dequant_scale", "quantised inputs need a dequant_scale: expected 1")
        hint = ". Is quant_type meant to be mxfp?" if self.dequant_scale_dtype == "fp8_e8m0" else ""
        require_dtype(scaling.x2_scale, SCALE_DTYPES, hint=hint)
        scaling.x2_cells.require_shape(*column_scale_shapes(self.x2.shape[1]).values())
        if scaling.x1_cells and scaling.x1_scale:
            require_dtype(scaling.x1_scale, ["fp32"])
            per_tensor = [(1,)] if self.x1.format.is_float else []
            scaling.x1_cells.require_shape((scaling.rows,), *per_tensor, hint=", one for each row of x1")

    def symbol(self, chip: str | None) -> str:
        if self.x1.format.is_float:
            return "aclnnQuantMatmulAllReduceV4"
        if self.communication.scales:
            return "aclnnQuantMatmulAllReduceV3"
        return "aclnnQuantMatmulAllReduceV2" if self.scaling.x1_scale else "aclnnQuantMatmulAllReduce"

    def product(self, x: Inputs[Value], ops: SmallOps) -> Value:
        before, after = (None, x.get("bias")) if self.scaling.blocking else (x.get("bias"), None)
        out = self.communication.term_format(self.output_format)
        scaled = ops.quant_matmul(
            x.x1, x.x2, out, left_scale=x.get("pertoken_scale"), right_scale=x.dequant_scale, bias=before
        )
        return ops.add(scaled, after)

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        return {"output": self.communication.all_reduce(self.term(x, ops), x, ops, self.output_format)}

    def calibrate(self, x: Inputs[Value], ops: SmallOps) -> HostInputs:
        return self.communication.calibrate(self.term(x, ops), ops)

    def keywords(self, x: Inputs[Tensor]) -> dict[str, object]:
        names, scaling = ("pertoken_scale", "dequant_scale"), self.scaling
        keywords = super().keywords(x) | x.given(*names) | scaling.keywords(*names)
        if isinstance(scaling, MxScaling):
            keywords["dequant_scale"] = scaling.x2_scale_argument(x.dequant_scale)
            keywords["pertoken_scale"] = x.pertoken_scale.view(scaling.x1_cells.shape or ())
        if self.x1.format.is_float:
            keywords["y_dtype"] = self.output_format.stored
        return keywords | self.communication.keywords(x)

    @classmethod
    def completed(cls, choices: dict[str, Any]) -> dict[str, Any]:
        out = choices["out"] or ("bf16" if choices["scale"] == "bf16" else "fp16")
        return with_even_packed_axes(choices) | {"out": out}

    @classmethod
    def cells_for(cls, choices: dict[str, Any]) -> dict[str, object]:
        dtype, is_int8 = choices["dtype"], choices["dtype"] == "int8"
        scale_shape = column_scale_shapes(choices["n"])[choices["form"] or "channel"]
        return super().cells_for(choices) | {
            "input_tensor_dtype": [dtype, choices["dtype2"] or dtype, "int32" if is_int8 else "fp32"],
            "input_tensor_range": [operand_range(dtype)] * 2 + [(-30000, 30000) if is_int8 else (-10, 10)],
            **x3_cells_for(choices, (-10, 10)),
            "is_nz": bool(choices["nz"]),
            "is_dequant_scale": True,
            **named_cells("dequant_scale", scale_shape, choices["scale"], weight_scale_range(dtype)),
        }

    def choices(self) -> dict[str, Any]:
        choices = super().choices() | self.scaling.choices()
        choices |= {"commquant": bool(self.communication.scales), "per_tile": self.per_tile}
        if self.x1.format.is_float or self.output_format is not self._int8_output:
            choices["out"] = self.output_format.name
        if self.scaling.blocking:
            return choices
        form, pertoken = form_of(self.dequant_scale_shape, self.x2.shape[1]), bool(self.scaling.x1_scale)
        return choices | {"scale": self.dequant_scale_dtype, "form": form, "pertoken": pertoken}
