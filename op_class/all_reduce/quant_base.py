"""All that the four versions of QuantMatmulAllReduce do. They differ in which of these columns they have."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil, isfinite
from typing import Any, ClassVar

from pydantic import Field
from torch import Tensor

from mc2_harness.cases.columns import Columns, Switch, Word
from mc2_harness.golden.lossy import int8_scale
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.saved_form import SavedForm
from mc2_harness.op_interface.space import Size
from mc2_harness.tensors.formats import BF16, FORMATS, FP16, FP32, MX_BLOCK, PACKED_SCALE, Format
from mc2_harness.tensors.specs import HostInputs, Role, TensorSpec
from op_class.all_reduce.base import AllReduceOp, X3Columns
from op_class.common import HALF, PLAIN, NzColumn, require
from op_class.parts.named_tensors import (
    SpareDtype,
    SpareRange,
    SpareShape,
    named,
    named_cells,
    require_dtype,
    require_shape,
)
from op_class.parts.scaled import (
    FP8,
    SCALE_DTYPES,
    GroupSizeColumn,
    ScaledOp,
    column_scale_shapes,
    fit_packed_axes,
    form_of,
    operand_range,
    weight_scale_range,
)

_BLOCKINGS = {"per_block": "per_block", "mxfp": "mx"}
_COMM_SCALES = ("commquant_scale1", "commquant_scale2")
_LONGEST_AXIS = 65535
# fp8 rounds a sum of this size by well under the 1 that a lost k changes.
_FP8_PROBE_DEVIATION = 2


class DequantColumns(Columns):
    is_dequant_scale: Switch = Field(True, description="Pass x2's scale. No legal case does without it.")
    dequant_scale_shape: SpareShape = Field(None, description="Of x2's scale: [N], [1,N] or [1].")
    dequant_scale_dtype: SpareDtype = Field(
        None, description="int64 and uint64 are packed scales. With int8 inputs, bf16 gives a bf16 output."
    )
    dequant_scale_range: SpareRange = Field((-1, 1), description="(low, high) of x2's scale.")


class PerTokenColumns(Columns):
    is_pertoken: Switch = Field(False, description="Scale each row of the product.")
    pertoken_scale_shape: SpareShape = Field(None, description="Of x1's scale: [M] or [B*S].")
    pertoken_scale_dtype: SpareDtype = Field(None, description="fp32.")
    pertoken_scale_range: SpareRange = Field((-1, 1), description="(low, high) of x1's scale.")


class Int8CommunicationColumns(Columns):
    is_commquant: Switch = Field(
        False, description="Communicate in int8. Its scales are derived from the data."
    )
    commquant_scale1_shape: SpareShape = Field(None, description="Of the terms' scale: [N] or [1,N].")
    commquant_scale1_dtype: SpareDtype = Field(None, description="The output's dtype: fp16 or bf16.")
    commquant_scale2_shape: SpareShape = Field(None, description="Of the sum's scale: [N] or [1,N].")
    commquant_scale2_dtype: SpareDtype = Field(None, description="The output's dtype: fp16 or bf16.")


class QuantTypeColumns(GroupSizeColumn):
    quant_type: Word = Field(
        "none",
        description="per_block or mxfp: pertoken_scale and dequant_scale cover blocks of x1 and x2. "
        "per_tile: communicate in x1's fp8 type. Anything else: neither. x3_dtype names the output's dtype.",
    )


class QuantAllReduceOp(DequantColumns, NzColumn, X3Columns, ScaledOp, AllReduceOp):
    scale_names = ("pertoken_scale", "dequant_scale")
    operands: ClassVar[tuple[str, ...]] = ("int8",)
    sizes: ClassVar = {"m": Size(), "k": Size(1, _LONGEST_AXIS), "n": Size()}

    @property
    def blocking(self) -> str | None:
        return _BLOCKINGS.get(getattr(self, "quant_type", ""))

    @property
    def per_tile(self) -> bool:
        return getattr(self, "quant_type", "") == "per_tile"

    @property
    def has_scales(self) -> tuple[bool, bool]:
        return (True, True) if self.blocking else (self.switch("is_pertoken"), self.is_dequant_scale)

    @property
    def comm_scales(self) -> list[TensorSpec]:
        wanted = self.switch("is_commquant") and not self.per_tile
        return [named(self, name, Role.CALIBRATED) for name in _COMM_SCALES if wanted]

    @property
    def linear_in_columns(self) -> bool:  # type: ignore[override]
        """Under fp8 communication, a column's noise depends on its tile's peak."""
        return not self.per_tile

    @property
    def probe_deviation(self) -> float:
        return _FP8_PROBE_DEVIATION if self.per_tile else super().probe_deviation

    @property
    def output_format(self) -> Format:
        if self.x1.format.is_float:
            require(self.x3_dtype is not None, "x3_dtype", "expected the output's dtype, even without x3")
            return FORMATS[str(self.x3_dtype)]
        return self.comm_scales[0].format if self.comm_scales else self._int8_output

    @property
    def _int8_output(self) -> Format:
        return BF16 if self.dequant_scale_dtype == "bf16" else FP16

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        yield from (*super().inputs(rank), *self.comm_scales)

    def check_dtypes(self) -> None:
        self.check_operands(self.operands, ("int32",))
        out = self.output_format.name
        column = "x3_dtype" if self.x1.format.is_float else "commquant_scale1_dtype"
        legal = HALF if self.comm_scales else PLAIN
        require(out in legal, column, f"it makes the output {out}, expected {' or '.join(legal)}")
        if self.blocking:
            self.check_block_scales()
        else:
            self._check_scales()
        for scale in self.comm_scales:
            require_shape(self, scale.name, self.x2.shape[1:], (1, self.x2.shape[1]))
            require_dtype(scale, [out], hint=", the output's dtype")
        if self.per_tile:
            require_dtype(self.x1, FP8, "input_tensor_dtype", " with per_tile")
        for spec in self.inputs(0) if self.per_tile or self.comm_scales else ():
            message = f"the range of {spec.name} has nan or inf, which 8-bit communication cannot carry"
            require(all(map(isfinite, spec.range)), None, message)

    def _check_scales(self) -> None:
        require(
            self.is_dequant_scale, "is_dequant_scale", "quantised inputs need a dequant_scale: expected 1"
        )
        assert self.x2_scale is not None
        hint = ". Is quant_type meant to be mxfp?" if self.dequant_scale_dtype == "fp8_e8m0" else ""
        require_dtype(self.x2_scale, SCALE_DTYPES, hint=hint)
        require_shape(self, "dequant_scale", *column_scale_shapes(self.x2.shape[1]).values())
        if self.x1_scale:
            require_dtype(self.x1_scale, ["fp32"])
            per_tensor = [(1,)] if self.x1.format.is_float else []
            require_shape(self, "pertoken_scale", (self.rows,), *per_tensor, hint=", one for each row of x1")

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        (k, n), out = self.x2.shape, self.output_format.name
        if n > _LONGEST_AXIS and not self.is_trans_b:
            yield f"N={n} is above {_LONGEST_AXIS}, which needs is_trans_b"
        if self.x1.format is not self.x2.format:
            yield "x1 and x2 must have one dtype"
        if self.x1.format.bits == 4 and ceil(k / MX_BLOCK) % 2:
            yield f"fp4 needs an even number of blocks of 32, which K={k} does not give"
        if self.x2_scale and not self.blocking:
            packed = self.x2_scale.format is PACKED_SCALE
            if packed == bool(self.x1_scale) and self.x2_scale.format is not BF16:
                rule = "takes no" if packed else "needs a"
                yield f"a dequant_scale of {self.dequant_scale_dtype} {rule} pertoken_scale"
        if not self.x1.format.is_float:
            if self.output_format is not self._int8_output:
                yield f"torch_npu gives {self._int8_output.name} with this dequant_scale, not {out}"
            if "quant_type" in type(self).model_fields and self.x3_dtype not in (None, out):
                yield f"int8 inputs give {out} with these scales, whatever x3_dtype says"

    def runs_on(self, chip: str) -> bool:
        return not self.x1.format.is_float or chip == "910D"

    def symbol(self, chip: str | None) -> str:
        version = (
            "V4" if self.x1.format.is_float else "V3" if self.comm_scales else "V2" if self.x1_scale else ""
        )
        return f"aclnnQuantMatmulAllReduce{version}"

    def product(self, x: Inputs[Value], ops: SmallOps) -> Value:
        before, after = (None, x.get("bias")) if self.blocking else (x.get("bias"), None)
        out = FP32 if self.per_tile else self.output_format
        scaled = ops.quant_matmul(
            x.x1, x.x2, out, left_scale=x.get("pertoken_scale"), right_scale=x.dequant_scale, bias=before
        )
        return ops.add(scaled, after)

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        if self.per_tile:
            return {"output": ops.fp8_all_reduce(self.term(x, ops), self.x1.format, self.output_format)}
        if self.comm_scales:
            return {"output": ops.int8_all_reduce(self.term(x, ops), x.commquant_scale1, x.commquant_scale2)}
        return super().golden(x, ops)

    def calibrate(self, x: Inputs[Value], ops: SmallOps) -> HostInputs:
        first, second = self.comm_scales
        term = self.term(x, ops).map(lambda tensor: tensor.flatten(0, -2))
        own_peaks = term.map(lambda tensor: tensor.abs().amax(0, keepdim=True))
        steps = int8_scale(ops.all_gather(own_peaks).data.amax(0), first.format)
        # Each term is off by up to half a step when it is summed.
        reach = ops.all_reduce(term).data.abs().amax(0) + steps.double() * self.ranks / 2
        return {
            first.name: steps.view(first.shape),
            second.name: int8_scale(reach, second.format).view(second.shape),
        }

    def keywords(self, x: Inputs[Tensor]) -> dict[str, object]:
        keywords = super().keywords(x) | x.given(*self.scale_names) | self.scale_keywords(*self.scale_names)
        if self.blocking == "mx":
            keywords["pertoken_scale"] = x.pertoken_scale.view(dict(self)["pertoken_scale_shape"])
        for number, scale in enumerate(self.comm_scales, 1):
            keywords[f"comm_quant_scale_{number}"] = x[scale.name]
        if self.x1.format.is_float:
            keywords["y_dtype"] = self.output_format.stored
        return keywords | ({"comm_quant_mode": 1} if self.per_tile else {})

    @classmethod
    def cells_of(cls, choices: dict[str, Any]) -> dict[str, Any]:
        fit_packed_axes(choices)
        dtype, n, is_int8 = choices["dtype"], choices["n"], choices["dtype"] == "int8"
        out = choices["out"] = choices["out"] or ("bf16" if choices["scale"] == "bf16" else "fp16")
        quant_types = {blocking: name for name, blocking in _BLOCKINGS.items()}
        cells = super().cells_of(choices) | {
            "input_tensor_dtype": [dtype, choices["dtype2"] or dtype, "int32" if is_int8 else "fp32"],
            "input_tensor_range": [operand_range(dtype)] * 2 + [(-30000, 30000) if is_int8 else (-10, 10)],
            "x3_range": (-10, 10),
            "is_dequant_scale": True,
            "is_pertoken": bool(choices["pertoken"] or choices["blocking"]),
            "is_commquant": bool(choices["commquant"]),
            **named_cells(_COMM_SCALES[0], [n], out, None),
            **named_cells(_COMM_SCALES[1], [n], out, None),
            "quant_type": "per_tile"
            if choices["per_tile"]
            else quant_types.get(choices["blocking"], "per_channel"),
        }
        if choices["blocking"]:
            return cells | cls.block_cells(choices)
        shape = column_scale_shapes(n)[choices["form"]]
        return cells | {
            **named_cells("dequant_scale", shape, choices["scale"], weight_scale_range(dtype)),
            **named_cells("pertoken_scale", [(choices["batch"] or 1) * choices["m"]], "fp32", (0.5, 2)),
            "group_size": -1,
        }

    def choices(self) -> dict[str, Any]:
        choices = super().choices() | self.operand_choices()
        choices |= {"commquant": bool(self.comm_scales), "per_tile": self.per_tile}
        if self.x1.format.is_float or self.output_format is not self._int8_output:
            choices["out"] = self.output_format.name
        if self.blocking:
            return choices
        form = form_of(self.dequant_scale_shape, self.x2.shape[1])
        return choices | {"scale": self.dequant_scale_dtype, "form": form, "pertoken": bool(self.x1_scale)}

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        copies = {f"../../comm_quant_scale_{number}.bin": name for number, name in enumerate(_COMM_SCALES, 1)}
        return replace(super().saved_form(rank, chip), copies=copies)
