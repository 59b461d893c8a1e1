"""The quantised matmuls beside an all-to-all, even or uneven."""

import ml_dtypes
import numpy as np

from standin_cann import refusals
from standin_cann.aclnn import Arguments, define
from standin_cann.fused import blocks, exchanged, regrouped
from standin_cann.hccl import communicator
from standin_cann.matmuls import scaled_product
from standin_cann.memory import DTYPES, cast, widened
from standin_cann.process import CHIP, require
from standin_cann.refusals import E8M0, FP4, FP8, HALF, HIF8, MAX_AXIS, WIDE, checks, shaped, typed, within

PER_TENSOR, PER_CHANNEL, PER_TOKEN, MX, DYNAMIC = 1, 2, 3, 6, 7


def _product(a, x1, x1_scale):
    """Each chip has its own place for the bias."""
    x2_scale = a.x2_scale.swapaxes(0, 1) if a.x2_mode == MX else a.x2_scale
    return scaled_product(
        Arguments(a, x1=x1, x1_scale=x1_scale, x2_scale=x2_scale), bias_first=CHIP == "910D"
    )


def quant_matmul_all_to_all(a):
    comm = communicator(a.group)
    return np.concatenate(comm.all_to_all(np.split(_product(a, a.x1, a.x1_scale), comm.size, 1)))


def _quantised(rows, dtype):
    is_integer = "int" in dtype.name
    largest = np.float32((ml_dtypes.iinfo if is_integer else ml_dtypes.finfo)(dtype).max)
    scales = np.abs(rows).max(1) / largest
    scaled = np.nan_to_num(rows / scales[:, None]).clip(-largest, largest)
    return np.rint(scaled).astype(np.int8) if is_integer else scaled.astype(dtype), scales


def all_to_all_quant_matmul(a):
    comm = communicator(a.group)

    def joined(rows):
        return np.concatenate(comm.all_to_all(np.split(rows, comm.size)), 1)

    x = joined(a.x1)
    if a.x1_mode == DYNAMIC:
        dtype = a.x2.dtype if CHIP == "910B" else np.dtype(DTYPES[a.x1_quant_dtype])
        return _product(
            a, *_quantised(widened(x) * (1 if a.x1_scale is None else widened(a.x1_scale)), dtype)
        ), x
    return _product(
        a, x, joined(a.x1_scale) if a.x1_mode == MX else np.split(a.x1_scale, comm.size)[comm.rank]
    ), x


def unpack_words(a):
    """An int32 holds eight int4 along the last axis."""
    for tensor in (a.x1, a.x2, a.all_to_all_out):
        if tensor and tensor.dtype == np.int32:
            tensor.dtype, tensor.packed = np.dtype(ml_dtypes.int4), True
            tensor.shape[1], tensor.strides[0], tensor.offset = (
                8 * tensor.shape[1],
                8 * tensor.strides[0],
                8 * tensor.offset,
            )


def even_rules(a):
    exchanges_first, ranks = "all_to_all_out" in a, communicator(a.group).size
    (m, width), (k, n) = a.x1.shape, a.x2.shape
    refusals.not_empty(a)
    require(k == width * (ranks if exchanges_first else 1), "The k-axis of x2 does not fit x1.")
    require(not a.transpose_x1 and not refusals.transposed(a.x1), "x1 must not be transposed.")
    require(
        not (a.comm_scale or a.x1_offset or a.x2_offset or a.comm_quant_mode), "A reserved input is given."
    )
    within("The k-axis", k, 1, 35000 if exchanges_first and CHIP == "910B" else MAX_AXIS)
    require(a.x2_scale and (a.x1_scale or a.x1_mode == DYNAMIC), "A scale is null.")
    shaped("bias", a.bias, [n])
    modes = {
        ("910B", False): [(PER_TOKEN, PER_CHANNEL)],
        ("910B", True): [(PER_TOKEN, PER_CHANNEL), (DYNAMIC, PER_CHANNEL)],
        ("910D", False): [(PER_TOKEN, PER_CHANNEL), (MX, MX)],
        ("910D", True): [(DYNAMIC, PER_CHANNEL), (MX, MX)],
    }[CHIP, exchanges_first]
    require((a.x1_mode, a.x2_mode) in modes, f"The quant modes must be among {modes}.")
    if a.x1_mode != MX:
        typed("x2_scale", a.x2_scale, "float32")
        shaped("x2_scale", a.x2_scale, [n])
    if a.x1_mode == PER_TOKEN:
        typed("x1_scale", a.x1_scale, "float32")
        shaped("x1_scale", a.x1_scale, [m])
    (_even_rules_of_910b if CHIP == "910B" else _even_rules_of_910d)(a, exchanges_first)


def _even_rules_of_910b(a, exchanges_first):
    require(a.bias, "bias must not be null.")
    require(not refusals.transposed(a.x2), "x2 must be contiguous.")
    typed("y", a.y, *HALF)
    typed("bias", a.bias, a.y.dtype.name, "float32")
    if a.x1_mode == PER_TOKEN:
        for name in ("x1", "x2"):
            typed(name, a[name], "int4" if exchanges_first else "int8")
        return
    typed("x2", a.x2, "int8", "int4")
    for name in ("x1", "x1_scale"):
        typed(name, a[name], a.y.dtype.name)
    shaped("x1_scale", a.x1_scale, a.x2.shape[:1])
    require(a.x2.shape[0] % 16 == 0, "The k-axis of x2 must be a multiple of 16.")


def _even_rules_of_910d(a, exchanges_first):
    (m, width), (k, n) = a.x1.shape, a.x2.shape
    typed("y", a.y, *WIDE)
    typed("bias", a.bias, "float32")
    typed("x1", a.x1, *{PER_TOKEN: FP8, DYNAMIC: HALF, MX: (*FP8, FP4)}[a.x1_mode])
    typed("x2", a.x2, *((FP4,) if a.x1.packed else FP8))
    if a.x1_mode == DYNAMIC:
        typed("x1_scale", a.x1_scale)
        within("x1QuantDtype", a.x1_quant_dtype, 35, 36)
    if a.x1_mode == MX:
        require(refusals.may_be_transposed(a.x2), "With MX scales, x2 must be transposed.")
        require(not exchanges_first or width % 64 == 0, "With MX scales, k must be a multiple of 64.")
        require(not a.x1.packed or -(-k // 32) % 2 == 0, "fp4 needs an even number of blocks along k.")
        for name, lines, depth in (("x1_scale", m, width), ("x2_scale", n, k)):
            typed(name, a[name], E8M0)
            shaped(name, a[name], [lines, -(-depth // 64), 2])


def _scaled(x, weight, x_scale, weight_scale):
    if not len(x):
        return np.zeros((0, weight.shape[1]), np.float32)
    return scaled_product(
        Arguments(x1=x, x2=weight, x1_scale=x_scale, x2_scale=weight_scale), bias_first=False
    )


def _experts(a, rows, scales, counts):
    is_mx, sizes = a.x_mode == MX, counts.sum(0)
    row_scales = blocks(scales, sizes) if is_mx else [scales] * len(sizes)
    weight_scales = a.weight_scale if is_mx else [a.weight_scale] * len(sizes)
    return np.concatenate(list(map(_scaled, blocks(rows, sizes), a.weight, row_scales, weight_scales)))


def _shared_expert(a):
    return None if a.mm_x is None else _scaled(a.mm_x, a.mm_weight, a.mm_x_scale, a.mm_weight_scale)


def all_to_all_v_quant_grouped_matmul(a):
    counts, scales = np.reshape(a.recv_counts, (a.ep_size, -1)), a.x_scale
    permuted = regrouped(exchanged(a, a.x), counts)
    if a.x_mode == MX:
        scales = regrouped(exchanged(a, scales.reshape(len(scales), 2 * scales.shape[1])), counts)
    return _experts(a, permuted, scales, counts), _shared_expert(a), permuted


def quant_grouped_matmul_all_to_all_v(a):
    counts = np.reshape(a.send_counts, (a.ep_size, -1))
    products = cast(_experts(a, a.x, a.x_scale, counts), a.y.dtype)
    return exchanged(a, regrouped(products, counts.T)), _shared_expert(a)


def routed_rules(a):
    refusals.routed_shapes(a)
    require(a.x_mode in (PER_TENSOR, MX), "The quant mode must be 1 or 6.")
    require(not a.comm_scale and not a.comm_quant_mode, "The traffic cannot be quantised.")
    kinds = (HIF8,) if a.x_mode == PER_TENSOR else (FP4,) if a.x.packed else FP8
    for prefix in ("", "mm_") if a.mm_x else ("",):
        x, weight, x_scale, weight_scale = (
            a[prefix + name] for name in ("x", "weight", "x_scale", "weight_scale")
        )
        require(
            a[f"{prefix}x_mode"] == a[f"{prefix}weight_mode"] == a.x_mode, "The quant modes must be equal."
        )
        require(x_scale and weight_scale, "A scale is null.")
        typed("y", a[f"{prefix}y"], *HALF)
        *experts, k, n = weight.shape
        require(not x.packed or k != 2, "With fp4, H must not be 2.")
        pairs = -(-k // 64)
        for operand, scale, shape in (
            (x, x_scale, [x.shape[0], pairs, 2]),
            (weight, weight_scale, [*experts, pairs, n, 2]),
        ):
            typed("An operand", operand, *kinds)
            typed("A scale", scale, E8M0 if a.x_mode == MX else "float32")
            shaped("a scale", scale, shape if a.x_mode == MX else [1])
        if a.x_mode == MX and min(pairs, n) > 1:
            is_transposed = weight_scale.strides[-3] < weight_scale.strides[-2]
            require(is_transposed == refusals.transposed(weight), "A weight and its scale must lie alike.")


TENSORS = "x1 x2 bias x1_scale x2_scale comm_scale x1_offset x2_offset"
MODES = "x1_mode:int x2_mode:int comm_quant_mode:int comm_quant_dtype:int"
LAST = "group_size:int transpose_x1:bool transpose_x2:bool y:out"
EVEN = checks({"910B": (2, 8), "910D": (2, 16)}, unpack_words, even_rules)
define("QuantMatmulAlltoAll", f"{TENSORS} axes:ints group:str {MODES} {LAST}", quant_matmul_all_to_all, EVEN)
define(
    "AlltoAllQuantMatmul",
    f"{TENSORS} group:str axes:ints {MODES} x1_quant_dtype:int {LAST} all_to_all_out:out",
    all_to_all_quant_matmul,
    EVEN,
)

OPERANDS = """x weight x_scale weight_scale send_counts_tensor recv_counts_tensor
    mm_x mm_weight mm_x_scale mm_weight_scale"""
FOUR_MODES = "x_mode:int weight_mode:int mm_x_mode:int mm_weight_mode:int"
EXCHANGE = """group:str ep_size:int send_counts:ints recv_counts:ints transpose_weight:bool
    transpose_mm_weight:bool"""
ROUTED = checks({"910D": (2, 256)}, routed_rules)
define(
    "AlltoAllvQuantGroupedMatMul",
    f"{OPERANDS} {FOUR_MODES} {EXCHANGE} block:int permute:bool y:out mm_y:out permute_out:out",
    all_to_all_v_quant_grouped_matmul,
    ROUTED,
)
define(
    "QuantGroupedMatMulAlltoAllv",
    f"""{OPERANDS} comm_scale {FOUR_MODES} comm_quant_mode:int comm_quant_dtype:int block:int {EXCHANGE}
    y:out mm_y:out""",
    quant_grouped_matmul_all_to_all_v,
    ROUTED,
)
