"""A matmul of int8 or of 8-bit or 4-bit floats, then all-reduce."""

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field

from mc2_harness import Example, register
from mc2_harness.cases.columns import Word
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.saved_form import SavedForm
from op_class.all_reduce.columns import (
    CommScaleDtype,
    IsCommQuant,
    IsPerToken,
    PerTokenDtype,
    PerTokenRange,
    PerTokenShape,
    SumScaleShape,
    TermScaleShape,
    commquant_cells_for,
    pertoken_cells_for,
    row_axes,
)
from op_class.all_reduce.communication import SCALE_FILES, Communication, Fp8Communication, Int8Communication
from op_class.all_reduce.quant import ANY_MODE, ILLEGAL, ONE_TOKEN, SHORT_ROW_SCALE, SMALL
from op_class.all_reduce.quant_base import QuantAllReduceOp
from op_class.parts.model_layers import decoding, row_parallel
from op_class.parts.modes import Mode
from op_class.parts.named_tensors import (
    TensorCells,
)
from op_class.parts.quant_formats import (
    BYTE_FLOATS,
    E4M3,
    E5M2,
    FP4,
)
from op_class.parts.saved_forms import (
    listed_form,
)
from op_class.parts.scaling import (
    BlockScaling,
    GroupSize,
    MxScaling,
    PerBlockScaling,
    Scaling,
)

_SCALES = ("pertoken_scale", "dequant_scale")
_BLOCK_SCALINGS: dict[str, type[BlockScaling]] = {"per_block": PerBlockScaling, "mxfp": MxScaling}
_TOKENS = {"scale": "fp32", "pertoken": True, "form": "channel"}
_E1M2 = Mode.of(dtype="fp4_e1m2", out="fp16", blocking="mx", transposed=True)
_MODES = (
    Mode.of(dtype=E4M3, out="fp16", **_TOKENS),
    Mode.of(dtype=E5M2, out="bf16", **_TOKENS, bias=True),
    Mode.of(dtype="hif8", out="fp32", **_TOKENS, transposed=True),
    Mode.of(dtype=E4M3, out="fp32", **_TOKENS, bias=True, transposed=True),
    Mode.of(dtype=E5M2, out="bf16", **_TOKENS),
    Mode.of(dtype="hif8", out="fp16", **_TOKENS, bias=True),
    Mode.of(dtype=E4M3, out="fp16", scale="uint64", form="channel"),
    Mode.of(dtype=E5M2, out="bf16", scale="uint64", form="row", bias=True),
    Mode.of(dtype="hif8", out="fp16", scale="uint64", form="tensor", transposed=True),
    Mode.of(dtype=E4M3, out="bf16", scale="uint64", form="channel", bias=True, transposed=True),
    Mode.of(dtype=E4M3, out="fp16", blocking="per_block"),
    Mode.of(dtype=E5M2, out="bf16", blocking="per_block", transposed=True),
    Mode.of(dtype="hif8", out="fp32", blocking="per_block"),
    Mode.of(dtype=E4M3, out="fp16", blocking="mx", bias=True, transposed=True),
    Mode.of(dtype=E5M2, out="bf16", blocking="mx", transposed=True),
    Mode.of(dtype="fp4_e2m1", out="fp32", blocking="mx", bias=True, transposed=True),
    _E1M2,
    Mode.of(dtype=E4M3, out="fp16", **_TOKENS, per_tile=True),
    Mode.of(dtype=E5M2, out="bf16", **_TOKENS, per_tile=True, bias=True),
    Mode.of(dtype=E4M3, out="fp32", **_TOKENS, per_tile=True, transposed=True),
    Mode.of(dtype=E5M2, out="fp16", **_TOKENS, per_tile=True, bias=True, transposed=True),
    Mode.of(dtype="int8", **_TOKENS, bias=True),
    Mode.of(dtype="int8", **_TOKENS, commquant=True, bias=True),
)
_W8A8 = Mode.of(dtype="int8", bias=True, **_TOKENS)
_PER_BLOCK = Mode.of(dtype=E4M3, out="bf16", blocking="per_block", transposed=True)
_MX = Mode.of(dtype=E4M3, out="bf16", blocking="mx", transposed=True)
_FP4 = Mode.of(dtype=FP4[0], out="fp32", blocking="mx", transposed=True)
_PER_TILE = Mode.of(dtype=E4M3, out="bf16", per_tile=True, **_TOKENS)


@register("aclnnQuantMatmulAllReduceV4")
class QuantMatmulAllReduceV4(QuantAllReduceOp):
    """Like aclnnQuantMatmulAllReduceV3, but also supports 8-bit and 4-bit floats, per-block scales and MX."""

    c_tensors = ("x3", "pertoken_scale", "dequant_scale", "commquant_scale1", "commquant_scale2")
    performance_layout = "always_phases"
    operands = ("int8", *BYTE_FLOATS, *FP4)
    limits = (
        *QuantAllReduceOp.limits,
        Limit(
            "with int8 inputs the scales decide the output's dtype, whatever x3_dtype says",
            lambda op: op.x1.format.is_float or op.x3_dtype in (None, op.output_format.name),
        ),
    )
    options: ClassVar = {
        "mode": tuple(mode for mode in _MODES if mode != _E1M2),
        **ANY_MODE,
    }
    examples = (
        ONE_TOKEN,
        Example("positive_per_tile", SMALL | {"mode": _PER_TILE}, {"input_tensor_range": [(0, 10)] * 3}),
        Example("blocks_of_a_batch", {"mode": _PER_BLOCK, "batch": 2, "m": 130, "k": 300, "n": 257}),
        Example(
            "fp4_inf",
            {"mode": _FP4, "m": 17, "k": 128, "n": 40},
            {"input_tensor_range": [("inf", "-inf")] * 3},
        ),
        Example("mx_tail", {"mode": _MX, "m": 17, "k": 112, "n": 40}, {"group_size": -1}),
    )
    models = (
        *row_parallel("_mx", mode=_MX),
        *decoding(row_parallel("_w8a8", mode=_W8A8)),
        *decoding(row_parallel("_per_block", mode=_PER_BLOCK)),
        *decoding(row_parallel("_per_tile", mode=_PER_TILE)),
    )
    illegal = (
        *ILLEGAL,
        SHORT_ROW_SCALE,
        *(replace(each, label=f"int8_{each.label}", point={**each.point, "mode": _W8A8}) for each in ILLEGAL),
        Example("per_block_bias", SMALL | {"mode": _PER_BLOCK}, {"is_bias": True}),
        Example("short_mx_scale", SMALL | {"mode": _MX}, {"dequant_scale_shape": [129, 4, 2]}),
        Example("fp4_e1m2", {"mode": _E1M2, "m": 17, "k": 128, "n": 40}),
    )

    is_pertoken: IsPerToken = False
    pertoken_scale_shape: PerTokenShape = None
    pertoken_scale_dtype: PerTokenDtype = None
    pertoken_scale_range: PerTokenRange = (-1, 1)
    is_commquant: IsCommQuant = False
    commquant_scale1_shape: TermScaleShape = None
    commquant_scale1_dtype: CommScaleDtype = None
    commquant_scale2_shape: SumScaleShape = None
    commquant_scale2_dtype: CommScaleDtype = None
    group_size: GroupSize = -1
    quant_type: Word = Field(
        "none",
        description="per_block or mxfp: pertoken_scale and dequant_scale have one value for each block of "
        "x1 and x2. per_tile: communicate in x1's fp8 type. Other values have no effect. Set "
        "the output's dtype in x3_dtype.",
    )

    @classmethod
    def first_declarations(cls) -> dict[str, Any]:
        return super().first_declarations() | {"options": {**cls.options, "mode": _MODES}}

    @cached_property
    def scaling(self) -> Scaling:
        if scaling := _BLOCK_SCALINGS.get(self.quant_type):
            rows, columns = (TensorCells.of(self, name) for name in _SCALES)
            return scaling(self.x1, self.x2, x1_cells=rows, x2_cells=columns, group_size=self.group_size)
        return self.sum_scaling(self.is_pertoken)

    @cached_property
    def communication(self) -> Communication:
        if self.quant_type == "per_tile":
            return Fp8Communication(self.x1)
        return Int8Communication.of(self) if self.is_commquant else Communication()

    @classmethod
    def cells_for(cls, choices: dict[str, Any]) -> dict[str, object]:
        cells = super().cells_for(choices) | pertoken_cells_for(choices) | commquant_cells_for(choices)
        for quant_type, scaling in _BLOCK_SCALINGS.items():
            if scaling.blocking == choices["blocking"]:
                x1, x2 = (*row_axes(choices), choices["k"]), (choices["k"], choices["n"])
                return cells | scaling.cells(_SCALES, x1, x2, choices) | {"quant_type": quant_type}
        return cells | {"group_size": -1, "quant_type": "per_tile" if choices["per_tile"] else "per_channel"}

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        golden: dict[str, object] = {
            "family": "all_reduce",
            "communication": self.x1.format.name if self.per_tile else None,
        }
        arguments = self.c_arguments(self.scaling.packed_block, self.per_tile)
        return listed_form(self, golden, arguments, copies=SCALE_FILES)
