"""Quantised matmul, then all-reduce. Each version adds some columns."""

from dataclasses import replace
from typing import ClassVar

from mc2_harness.op_interface.saved_form import SavedForm
from mc2_harness.op_interface.space import Example
from op_class.all_reduce.quant_base import (
    Int8CommunicationColumns,
    PerTokenColumns,
    QuantAllReduceOp,
    QuantTypeColumns,
)
from op_class.common import BATCHES, PLAIN
from op_class.parts.model_layers import decoding, row_parallel
from op_class.parts.modes import OFF_OFF_ON_ON, OFF_ON, Mode
from op_class.parts.saved_forms import (
    OUTPUT,
    integers,
)
from op_class.parts.scaled import BYTE_FLOATS, FP4, FP8, SCALE_FORMS
from op_class.registry import register

_SMALL = {"m": 33, "k": 257, "n": 129}
_ANY_MODE = {"x3": OFF_ON, "nz": OFF_ON, "batch": BATCHES}
_INT8 = {"form": SCALE_FORMS, "transposed": OFF_ON, "bias": OFF_ON, **_ANY_MODE}
_ONE_TOKEN = Example("one_token", {"m": 1, "k": 1024, "n": 512})
_POSITIVE = Example("positive", _SMALL | {"bias": True}, {"input_tensor_range": [(0, 10)] * 3})
_ILLEGAL = (
    Example("k_differs", _SMALL, {"input_tensor_shape": [[33, 256], [512, 129], [129]]}),
    Example("k_above_65535", {"m": 1, "k": 65536, "n": 8}),
    Example("short_scale", _SMALL, {"dequant_scale_shape": [64]}),
    Example("no_scale", _SMALL, {"is_dequant_scale": False}),
    Example("short_x3", _SMALL | {"x3": True}, {"x3_shape": [32, 129]}),
)
_SHORT_ROW_SCALE = Example("short_pertoken", _SMALL, {"pertoken_scale_shape": [32]})


@register("aclnnQuantMatmulAllReduce")
class QuantMatmulAllReduce(QuantAllReduceOp):
    """Sums (x1 @ x2 + bias) * dequant_scale + x3 over the ranks, for int8 x1 and x2."""

    c_tensors = ("x3", "dequant_scale")
    options: ClassVar = {"mode": Mode.cycling(dtype="int8", scale=("int64", "bf16")), **_INT8}
    examples = (_ONE_TOKEN, _POSITIVE, Example("uint64_scale", _SMALL, {"dequant_scale_dtype": "uint64"}))
    models = row_parallel(transposed=True)
    illegal = _ILLEGAL


@register("aclnnQuantMatmulAllReduceV2")
class QuantMatmulAllReduceV2(PerTokenColumns, QuantAllReduceOp):
    """As aclnnQuantMatmulAllReduce, with a scale for each row too."""

    c_tensors = ("x3", "dequant_scale", "pertoken_scale")
    options: ClassVar = {"mode": Mode.cycling(dtype="int8", scale=("fp32", "bf16"), pertoken=True), **_INT8}
    examples = (
        _ONE_TOKEN,
        _POSITIVE,
        Example("inf_scale", _SMALL, {"pertoken_scale_range": ("inf", "-inf")}),
    )
    models = row_parallel(mode=options["mode"][1], transposed=True)
    illegal = (
        *_ILLEGAL,
        _SHORT_ROW_SCALE,
        Example("fp16_pertoken", _SMALL, {"pertoken_scale_dtype": "fp16"}),
    )


@register("aclnnQuantMatmulAllReduceV3")
class QuantMatmulAllReduceV3(Int8CommunicationColumns, PerTokenColumns, QuantAllReduceOp):
    """As aclnnQuantMatmulAllReduceV2, with the terms and their sum sent as int8."""

    c_tensors = ("x3", "dequant_scale", "pertoken_scale", "commquant_scale1", "commquant_scale2")
    options: ClassVar = {
        "mode": Mode.cycling(
            dtype="int8",
            scale=("fp32", "bf16", "int64", "bf16"),
            pertoken=OFF_OFF_ON_ON[::-1],
            commquant=True,
        ),
        **_INT8,
    }
    examples = (
        _ONE_TOKEN,
        _POSITIVE,
        Example("row_comm_scale", _SMALL, {"commquant_scale1_shape": [1, 129]}),
    )
    models = decoding(row_parallel(mode=options["mode"][1], transposed=True))
    illegal = (
        *_ILLEGAL,
        _SHORT_ROW_SCALE,
        Example("short_comm_scale", _SMALL, {"commquant_scale2_shape": [64]}),
    )


_TOKENS = {"scale": "fp32", "pertoken": True, "form": "channel"}
_VARIED = {"bias": OFF_ON, "transposed": OFF_OFF_ON_ON}
_W8A8 = Mode.of(dtype="int8", bias=True, **_TOKENS)
_PER_BLOCK = Mode.of(dtype=FP8[0], out="bf16", blocking="per_block", transposed=True)
_MX = Mode.of(dtype=FP8[0], out="bf16", blocking="mx", transposed=True)
_FP4 = Mode.of(dtype=FP4[0], out="fp32", blocking="mx", transposed=True)
_PER_TILE = Mode.of(dtype=FP8[0], out="bf16", per_tile=True, **_TOKENS)


@register("aclnnQuantMatmulAllReduceV4")
class QuantMatmulAllReduceV4(QuantTypeColumns, Int8CommunicationColumns, PerTokenColumns, QuantAllReduceOp):
    """As aclnnQuantMatmulAllReduceV3, and on 8-bit and 4-bit floats, with per-block or MX scales."""

    c_tensors = ("x3", "pertoken_scale", "dequant_scale", "commquant_scale1", "commquant_scale2")
    performance_layout = "always_phases"
    operands = ("int8", *BYTE_FLOATS, *FP4)
    options: ClassVar = {
        "mode": (
            *Mode.cycling(dtype=BYTE_FLOATS * 2, out=(*PLAIN, *PLAIN[::-1]), **_TOKENS, **_VARIED),
            *Mode.cycling(dtype=BYTE_FLOATS, out=PLAIN[:2], scale="uint64", form=SCALE_FORMS, **_VARIED),
            *Mode.cycling(dtype=BYTE_FLOATS, out=PLAIN, blocking="per_block", transposed=OFF_ON),
            *Mode.cycling(dtype=(*FP8, *FP4), out=PLAIN, blocking="mx", transposed=True, bias=OFF_ON[::-1]),
            *Mode.cycling(dtype=FP8, out=PLAIN, per_tile=True, **_TOKENS, **_VARIED),
            *Mode.cycling(dtype="int8", commquant=OFF_ON, **_TOKENS, bias=True),
        ),
        **_ANY_MODE,
    }
    examples = (
        _ONE_TOKEN,
        Example("positive_per_tile", _SMALL | {"mode": _PER_TILE}, {"input_tensor_range": [(0, 10)] * 3}),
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
        *_ILLEGAL,
        _SHORT_ROW_SCALE,
        *(
            replace(each, label=f"int8_{each.label}", point={**each.point, "mode": _W8A8})
            for each in _ILLEGAL
        ),
        Example("per_block_bias", _SMALL | {"mode": _PER_BLOCK}, {"is_bias": True}),
        Example("short_mx_scale", _SMALL | {"mode": _MX}, {"dequant_scale_shape": [129, 4, 2]}),
    )

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        form = super().saved_form(rank, chip)
        golden = {**form.golden, "communication": self.x1.format.name if self.per_tile else None}
        arguments = form.arguments and [
            *form.arguments[:-1],
            *integers(self.packed_block, self.per_tile),
            OUTPUT,
        ]
        return replace(form, golden=golden, arguments=arguments)
