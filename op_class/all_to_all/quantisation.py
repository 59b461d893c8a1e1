"""What the two quantised operators share: columns, scales, modes, and each chip's place for the bias."""

from collections.abc import Callable
from math import ceil
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from mc2_harness.cases.columns import Dtype, Integer, OneOf, Switch
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.saved_form import Argument
from mc2_harness.tensors.formats import E8M0, INT4, MX_BLOCK
from op_class.common import HALF, PLAIN, MatmulOp, require
from op_class.parts.expert_checks import MAX_AXIS, bias_dtype
from op_class.parts.modes import Mode
from op_class.parts.named_tensors import (
    SpareDtype,
    SpareRange,
    SpareShape,
    TensorCells,
    named_cells,
    require_dtype,
)
from op_class.parts.quant_formats import (
    E4M3,
    E5M2,
    FP4,
    MX,
    PER_CHANNEL,
    PER_TOKEN,
    operand_range,
    weight_scale_range,
)
from op_class.parts.saved_forms import NULL, tensors
from op_class.parts.scaling import MxScaling, Scaling

SCALES = ("x1_scale", "x2_scale")
_PEAK = 3
MX_MODES = (
    Mode.of(dtype=E4M3, dtype2=E5M2, blocking="mx"),
    Mode.of(dtype=FP4[0], blocking="mx"),
)
# The C symbols' tensors. They take no communication scale and no offsets yet.
C_TENSORS = [
    Argument("stored", "x1"),
    *tensors("x2", "bias", "x1_scale"),
    Argument("stored", "x2_scale"),
    *[NULL] * 3,
]

IsBias = Annotated[
    Switch,
    Field(
        description="Add the bias (the third input). With an integer x2, the bias has the output's dtype or "
        "fp32, and is added after scaling. With a float x2, the bias is fp32, and is added "
        "before scaling (with MX, after scaling)."
    ),
]
OutputDtype = Annotated[Dtype, OneOf(*PLAIN), Field(description="The output's dtype.")]
ScaleDtype = Annotated[SpareDtype, Field(description="Write fp32. MX scales are always fp8_e8m0.")]
X2ScaleShape = Annotated[
    SpareShape, Field(description="Write [N]. With MX, the tool computes the shape from the inputs.")
]
ScaleRange = Annotated[
    SpareRange,
    Field(description="(low, high) of the scale. With MX, the tool computes the scale from the data."),
]
X2Mode = Annotated[Integer, OneOf(PER_CHANNEL, MX), Field(description="2: a scale for each column. 6: MX.")]


def _is_integer(op: MatmulOp) -> bool:
    return not op.x2.format.is_float


LIMITS = (
    Limit(f"x2 has a K of at most {MAX_AXIS}", lambda op: op.x2.shape[0] <= MAX_AXIS),
    Limit("x1 is not transposed", lambda op: not op.x1_transpose),
    Limit(
        "hif8 and fp4_e1m2 are not supported",
        lambda op: {op.x1.format.name, op.x2.format.name}.isdisjoint(("hif8", FP4[1])),
    ),
    Limit("MX needs a transposed x2", lambda op: op.x2_quant_mode != MX or op.is_trans_b),
    Limit(
        f"fp4 needs an even number of blocks of {MX_BLOCK} along K",
        lambda op: op.x1.format.name not in FP4 or ceil(op.x2.shape[0] / MX_BLOCK) % 2 == 0,
    ),
    Limit("x2 must hold integers", _is_integer, ["910B"]),
    Limit("x2 is not transposed", lambda op: not op.is_trans_b, ["910B"]),
    Limit("a bias is needed", lambda op: op.is_bias, ["910B"]),
    Limit("the output is fp16 or bf16", lambda op: op.output_dtype in HALF, ["910B"]),
    Limit("torchair converts only the modes of 910D", chips=["910B"], in_graphs=True),
    Limit("x2 must hold floats", lambda op: not _is_integer(op), ["910D"]),
)


def scaling_of(op: MatmulOp, is_mx: bool, has_x1_scale: bool, group_size: int | None) -> Scaling:
    if not is_mx:
        x1_cells, x2_cells = (TensorCells.of(op, name) for name in SCALES)
        return Scaling(op.x1, op.x2, x1_cells if has_x1_scale else None, x2_cells)
    for spec in (op.x1, op.x2):
        require(
            len(spec.shape) == 2, "input_tensor_shape", f"{spec.name} has {len(spec.shape)} axes, expected 2"
        )
    (first, *_), second = MxScaling.scale_shapes((), op.x1.shape, op.x2.shape, True)
    x1_cells, x2_cells = TensorCells(SCALES[0], first, E8M0.name), TensorCells(SCALES[1], second, E8M0.name)
    return MxScaling(op.x1, op.x2, x1_cells=x1_cells, x2_cells=x2_cells, group_size=group_size)


def check_scales(scaling: Scaling, x1_mode: int, x2_mode: int) -> None:
    require((x1_mode == MX) == (x2_mode == MX), "x2_quant_mode", "MX needs mode 6 for both x1 and x2")
    if isinstance(scaling, MxScaling):
        scaling.check_scales()
        return
    assert scaling.x2_cells and scaling.x2_scale
    require_dtype(scaling.x2_scale, ["fp32"])
    scaling.x2_cells.require_shape(scaling.x2.shape[1:], hint=", one for each column")
    if x1_mode == PER_TOKEN and scaling.x1_cells and scaling.x1_scale:
        require_dtype(scaling.x1_scale, ["fp32"])
        scaling.x1_cells.require_shape([scaling.rows], hint=", one for each row of x1")


def with_bias(scaling: Scaling, product: Callable[..., Value], bias: Value | None, ops: SmallOps) -> Value:
    """910B, which has the integers, adds it last. 910D adds it before the scales, except those of MX."""
    if scaling.x2.format.is_float and not scaling.blocking:
        return product(bias=bias)
    return ops.add(product(), bias)


def add_peaks(x1: Tensor, rank: int, ranks: int, is_gentle: bool) -> None:
    """Gives each joined row one largest element, at an end of some rank's part. No code is then at a tie."""
    turns = torch.arange(len(x1)) + int(is_gentle)
    rows = torch.nonzero(turns // 2 % ranks == ranks - 1 - rank).flatten()
    if x1.numel():
        x1[rows, turns[rows] % 2 - 1] *= _PEAK


def keywords_of(scaling: Scaling, x: Inputs[Tensor]) -> dict[str, object]:
    keywords: dict[str, object] = {**x.given("bias", *SCALES)}
    if scaling.blocking:  # Unlike other entries, these take x2's MX scale as it is stored.
        keywords["x2_scale"] = x.x2_scale.transpose(0, 1)
    return keywords | ({} if scaling.x2.format is INT4 else scaling.keywords(*SCALES))


def cells_for(plain: dict[str, Any], choices: dict[str, Any]) -> dict[str, object]:
    """The plain operator's cells for these choices, as those of static scales in the established columns."""
    x1, x2, is_mx = choices["dtype"], choices["dtype2"] or choices["dtype"], bool(choices["blocking"])
    renamed = {"is_trans_b": "x2_transpose", "all2all_out_flag": "alltoall_out_flag"}
    cells = {renamed.get(name, name): cell for name, cell in plain.items()} | {
        "input_tensor_dtype": [x1, x2, bias_dtype(choices["out"]) if "int" in x2 else "fp32"],
        "input_tensor_range": [operand_range(x1), operand_range(x2), (-10, 10)],
        "output_dtype": choices["out"],
        "x1_quant_mode": MX if is_mx else PER_TOKEN,
        "x2_quant_mode": MX if is_mx else PER_CHANNEL,
    }
    if is_mx:
        return cells
    return cells | {
        **named_cells("x1_scale", [choices["m"]], "fp32", (0.5, 2)),
        **named_cells("x2_scale", [choices["n"]], "fp32", weight_scale_range(x2)),
    }
