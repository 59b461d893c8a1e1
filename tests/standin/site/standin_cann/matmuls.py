"""Plain and quantised matmuls. The fused operators build on the same products."""

import en_dtypes
import numpy as np

from standin_cann.aclnn import define
from standin_cann.memory import cast, widened
from standin_cann.process import require

KEPT_SCALE_BITS = 0xFFFFE000


def product(x1, x2):
    """Accumulates in float32, or exactly for integers."""
    if "int" in x1.dtype.name:
        return x1.astype(np.float64) @ x2.astype(np.float64)
    return widened(x1) @ widened(x2)


def plus(values, addend):
    return values if addend is None else values + widened(addend)


def truncated(scale):
    return (scale.view(np.uint32) & np.uint32(KEPT_SCALE_BITS)).view(np.float32)


def factors(scale):
    """A 64-bit scale carries a float32 in its low word."""
    if scale.dtype.kind in "iu":
        return truncated(scale.astype(np.uint32))
    return widened(scale)


def _spread(scale, rows, columns, shape):
    spread = widened(scale).repeat(rows, -2).repeat(columns, -1)
    return spread[..., : shape[-2], : shape[-1]]


def scaled_product(a, *, bias_first):
    """x1 @ x2 with bias, under per-tensor, -channel, -token, -block or MX scales."""
    x1, x2, s1, s2 = a.x1, a.x2, a.x1_scale, a.x2_scale
    m, n, k = ((a.group_size or 0) >> shift & 0xFFFF for shift in (32, 16, 0))
    if s2 is not None and s2.dtype == en_dtypes.float8_e8m0:
        require(s2.shape == (-(-x2.shape[0] // 64), x2.shape[1], 2), "An MX x2 scale must be (k/64, n, 2).")
        s1, s2 = s1.reshape(-1, x1.shape[-2], s2.shape[0] * 2), s2.swapaxes(1, 2).reshape(-1, x2.shape[1])
        m, n, k = 1, 1, 32
    if k:
        x1, x2 = widened(x1) * _spread(s1, m, k, x1.shape), widened(x2) * _spread(s2, k, n, x2.shape)
        return plus(x1 @ x2, a.bias).reshape(*a.x1.shape[:-1], -1)
    y = plus(product(x1, x2), a.bias if bias_first else None).astype(np.float32)
    if s2 is not None:
        y = y * factors(s2).ravel()
    if s1 is not None:
        y = y * factors(s1).reshape((*x1.shape[:-1], 1) if s1.size > 1 else 1)
    return plus(y, None if bias_first else a.bias)


def weight_quant_product(a):
    def per_row(values):
        values = widened(values)
        return (
            values.repeat(a.antiquant_group_size, 0)[: len(a.x2)]
            if a.antiquant_group_size
            else values.ravel()
        )

    offset = 0 if a.antiquant_offset is None else per_row(a.antiquant_offset)
    weight = (a.x2.astype(np.float32) + offset) * per_row(a.antiquant_scale)
    return plus(product(a.x1, cast(weight, a.x1.dtype)), a.bias)


def quant_matmul(a):
    return scaled_product(
        a, bias_first=a.x2_scale.dtype.kind in "iu" or getattr(a.bias, "dtype", 0) == np.int32
    )


def grouped_matmul(a):
    """Groups of rows: several x, or one cut by group_list; one stacked weight, or several."""
    xs, weights, biases = a.x, a.weight, a.bias or None
    if weights[0].ndim == 3:
        weights, biases = weights[0], biases and biases[0]
    if len(xs) < len(weights):
        xs = np.split(xs[0], (a.group_list.cumsum() if a.group_list_type else a.group_list)[:-1])
    biases = [None] * len(weights) if biases is None else biases
    ys = tuple(plus(product(x, w), b) for x, w, b in zip(xs, weights, biases, strict=True))
    return np.concatenate(ys) if len(a.y) == 1 else ys


def without(names):
    """Refuses options that the maths here leaves out."""

    def check(a):
        for name in names.split():
            require(not a[name], f"the stand-in does not implement {name}")

    return check


def addmm(a):
    return a.alpha * product(a.x1, a.x2) + (a.beta * widened(a.bias) if a.beta else 0)


def packed_scale(a):
    return truncated(a.scale).view(np.uint32).astype(np.int64) | 1 << 46


define("Matmul Mm BatchMatMul MatmulWeightNz", "x1 x2 y:out cube_math:int8", lambda a: product(a.x1, a.x2))
define("Addmm Baddbmm", "bias x1 x2 beta:scalar alpha:scalar y:out cube_math:int8", addmm)
define("TransQuantParamV2", "scale offset y:out", packed_scale, without("offset"))
define("TransQuantParamV3", "scale offset round_mode:int y:out", packed_scale, without("offset round_mode"))
define(
    "QuantMatmulV4",
    """x1 x2 x2_scale offset:optional x1_scale:optional bias:optional transpose_x1:bool transpose_x2:bool
    y:out""",
    quant_matmul,
    without("offset transpose_x1 transpose_x2"),
)
define(
    "QuantMatmulV5 QuantMatmulWeightNz",
    """x1 x2 x1_scale:optional x2_scale y_scale:optional x1_offset:optional x2_offset:optional
    y_offset:optional bias:optional transpose_x1:bool transpose_x2:bool group_size:int y:out""",
    quant_matmul,
    without("y_scale x1_offset x2_offset y_offset transpose_x1 transpose_x2"),
)
_WEIGHT_QUANT = (
    "x1 x2 antiquant_scale antiquant_offset quant_scale quant_offset bias antiquant_group_size:int32"
)
for names, extra in (
    ("WeightQuantBatchMatmulV2 WeightQuantBatchMatmulNz", ""),
    ("WeightQuantBatchMatmulV3", "p:int32"),
):
    define(names, f"{_WEIGHT_QUANT} {extra} y:out", weight_quant_product, without("quant_scale quant_offset"))
_GROUPED = """x:tensors weight:tensors bias:tensors scale:tensors offset:tensors antiquant_scale:tensors
    antiquant_offset:tensors per_token_scale:tensors group_list act_input:tensors act_scale:tensors
    act_offset:tensors split_item:int group_type:int group_list_type:int act_type:int"""
for names, extra in (("GroupedMatmulV4", ""), ("GroupedMatmulV5", "tuning:ints")):
    signature = f"{_GROUPED} {extra} y:outs act_out:tensors scale_out:tensors"
    define(names, signature, grouped_matmul, without("scale antiquant_scale per_token_scale act_type"))
