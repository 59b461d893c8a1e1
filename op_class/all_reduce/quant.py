"""An int8 matmul, then all-reduce. Each version adds some columns."""

from functools import cached_property
from typing import Any, ClassVar

from mc2_harness import Example, register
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
)
from op_class.all_reduce.communication import SCALE_FILES, Communication, Int8Communication
from op_class.all_reduce.quant_base import QuantAllReduceOp
from op_class.common import BATCHES
from op_class.parts.model_layers import decoding, row_parallel
from op_class.parts.modes import OFF_ON, Mode
from op_class.parts.quant_formats import SCALE_FORMS
from op_class.parts.saved_forms import listed_form
from op_class.parts.scaling import Scaling

SMALL = {"m": 33, "k": 257, "n": 129}
ANY_MODE = {"x3": OFF_ON, "nz": OFF_ON, "batch": BATCHES}
_INT8 = {"form": SCALE_FORMS, "transposed": OFF_ON, "bias": OFF_ON, **ANY_MODE}
ONE_TOKEN = Example("one_token", {"m": 1, "k": 1024, "n": 512})
_POSITIVE = Example("positive", SMALL | {"bias": True}, {"input_tensor_range": [(0, 10)] * 3})
ILLEGAL = (
    Example("k_differs", SMALL, {"input_tensor_shape": [[33, 256], [512, 129], [129]]}),
    Example("k_above_65535", {"m": 1, "k": 65536, "n": 8}),
    Example("short_scale", SMALL, {"dequant_scale_shape": [64]}),
    Example("no_scale", SMALL, {"is_dequant_scale": False}),
    Example("short_x3", SMALL | {"x3": True}, {"x3_shape": [32, 129]}),
)
SHORT_ROW_SCALE = Example("short_pertoken", SMALL, {"pertoken_scale_shape": [32]})


@register("aclnnQuantMatmulAllReduce")
class QuantMatmulAllReduce(QuantAllReduceOp):
    """Sums (x1 @ x2 + bias) * dequant_scale + x3 over the ranks, for int8 x1 and x2."""

    c_tensors = ("x3", "dequant_scale")
    options: ClassVar = {
        "mode": (
            Mode.of(dtype="int8", scale="int64"),
            Mode.of(dtype="int8", scale="bf16"),
        ),
        **_INT8,
    }
    examples = (ONE_TOKEN, _POSITIVE, Example("uint64_scale", SMALL, {"dequant_scale_dtype": "uint64"}))
    models = row_parallel(transposed=True)
    illegal = ILLEGAL


@register("aclnnQuantMatmulAllReduceV2")
class QuantMatmulAllReduceV2(QuantAllReduceOp):
    """Like aclnnQuantMatmulAllReduce, but also has a scale for each row."""

    c_tensors = ("x3", "dequant_scale", "pertoken_scale")
    options: ClassVar = {
        "mode": (
            Mode.of(dtype="int8", scale="fp32", pertoken=True),
            Mode.of(dtype="int8", scale="bf16", pertoken=True),
        ),
        **_INT8,
    }
    examples = (
        ONE_TOKEN,
        _POSITIVE,
        Example("inf_scale", SMALL, {"pertoken_scale_range": ("inf", "-inf")}),
    )
    models = row_parallel(mode=options["mode"][1], transposed=True)
    illegal = (
        *ILLEGAL,
        SHORT_ROW_SCALE,
        Example("fp16_pertoken", SMALL, {"pertoken_scale_dtype": "fp16"}),
    )

    is_pertoken: IsPerToken = False
    pertoken_scale_shape: PerTokenShape = None
    pertoken_scale_dtype: PerTokenDtype = None
    pertoken_scale_range: PerTokenRange = (-1, 1)

    @cached_property
    def scaling(self) -> Scaling:
        return self.sum_scaling(self.is_pertoken)

    @classmethod
    def cells_for(cls, choices: dict[str, Any]) -> dict[str, object]:
        return super().cells_for(choices) | pertoken_cells_for(choices)


@register("aclnnQuantMatmulAllReduceV3")
class QuantMatmulAllReduceV3(QuantAllReduceOp):
    """Like aclnnQuantMatmulAllReduceV2, but sends each rank's result and the sum as int8."""

    c_tensors = ("x3", "dequant_scale", "pertoken_scale", "commquant_scale1", "commquant_scale2")
    options: ClassVar = {
        "mode": (
            Mode.of(dtype="int8", scale="fp32", pertoken=True, commquant=True),
            Mode.of(dtype="int8", scale="bf16", pertoken=True, commquant=True),
            Mode.of(dtype="int8", scale="int64", commquant=True),
            Mode.of(dtype="int8", scale="bf16", commquant=True),
        ),
        **_INT8,
    }
    examples = (
        ONE_TOKEN,
        _POSITIVE,
        Example(
            "row_comm_scale", SMALL, {"commquant_scale1_shape": [1, 129], "commquant_scale2_shape": [1, 129]}
        ),
    )
    models = decoding(row_parallel(mode=options["mode"][1], transposed=True))
    illegal = (
        *ILLEGAL,
        SHORT_ROW_SCALE,
        Example("short_comm_scale", SMALL, {"commquant_scale2_shape": [64]}),
        Example("comm_scale_axes_differ", SMALL, {"commquant_scale1_shape": [1, 129]}),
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

    @cached_property
    def scaling(self) -> Scaling:
        return self.sum_scaling(self.is_pertoken)

    @cached_property
    def communication(self) -> Communication:
        return Int8Communication.of(self) if self.is_commquant else Communication()

    @classmethod
    def cells_for(cls, choices: dict[str, Any]) -> dict[str, object]:
        return super().cells_for(choices) | pertoken_cells_for(choices) | commquant_cells_for(choices)

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        return listed_form(self, {"family": "all_reduce"}, self.c_arguments(), copies=SCALE_FILES)
