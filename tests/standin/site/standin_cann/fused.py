"""The MC2 symbols that torch_npu binds."""

import math

import ml_dtypes
import numpy as np

from standin_cann import refusals
from standin_cann.aclnn import Arguments, define
from standin_cann.hccl import communicator
from standin_cann.matmuls import factors, plus, product, scaled_product, truncated, weight_quant_product
from standin_cann.memory import cast, widened
from standin_cann.process import CHIP
from standin_cann.refusals import checks, k_in_range, one_half_dtype, operands_fit, second_version

TILE = 128


def _int8(values):
    return np.rint(values.astype(np.float16)).clip(-128, 127).astype(np.int8)


def _through_fp8(values, dtype):
    """What is left of the values after each run of 128 columns is scaled to fill an fp8 type."""
    tiles = []
    for tile in np.split(values, range(TILE, values.shape[-1], TILE), -1):
        peak = np.abs(tile).max(-1, keepdims=True)
        factor = np.where(peak > 0, np.float32(ml_dtypes.finfo(dtype).max) / peak, np.float32(1))
        tiles.append(widened((tile * factor).astype(dtype)) / factor)
    return np.concatenate(tiles, -1)


def matmul_all_reduce(a):
    comm = communicator(a.group)
    term = scaled_product(a, bias_first=True) if a.antiquant_scale is None else weight_quant_product(a)
    if a.comm_quant_mode:
        return _through_fp8(comm.all_reduce(_through_fp8(plus(term, a.x3), a.x1.dtype)), a.x1.dtype)
    term = cast(plus(widened(cast(term, a.y.dtype)), a.x3), a.y.dtype)
    if a.comm_scale_1 is None:
        return comm.all_reduce(term)
    first, second = widened(a.comm_scale_1), widened(a.comm_scale_2)
    total = comm.all_reduce(_int8(widened(term) / first).astype(np.float32))
    return _int8(total * (first / second)) * second


def read_past_scales(a):
    """The kernels of 910B and 910C take a scale's length from the matrices, whatever its own shape."""
    for scale, length in ((a.x1_scale, a.x1.shape[0]), (a.x2_scale, a.x2.shape[1])):
        if scale and CHIP != "910D" and math.prod(scale.shape) != length:
            scale.shape, scale.strides = [length], [1]


def _per_tensor(a):
    return CHIP == "910D" and a.x1_scale is not None and a.x1_scale.shape == a.x2_scale.shape == (1,)


def _local_product(a, *, bias_first):
    if _per_tensor(a):
        return plus(product(a.x1, a.x2), a.bias) * truncated(factors(a.x1_scale) * factors(a.x2_scale))
    return scaled_product(a, bias_first=bias_first)


def all_gather_matmul(a):
    comm = communicator(a.group)
    gathered = Arguments(a, x1=np.concatenate(comm.all_gather(a.x1)))
    if a.x1_scale is not None and not _per_tensor(a):
        gathered["x1_scale"] = np.concatenate(comm.all_gather(a.x1_scale))
    return _local_product(gathered, bias_first=True), gathered.x1


def matmul_reduce_scatter(a):
    if (
        a.comm_mode == "aiv"
        and a.x1_scale is None
        and a.x2_scale is not None
        and a.x2_scale.dtype == np.int64
    ):
        a = Arguments(a, bias=None)  # a defect of CANN: the step that would add it is skipped
    return communicator(a.group).reduce_scatter(cast(_local_product(a, bias_first=False), a.y.dtype))


def _oriented(weight, transposed):
    return weight.swapaxes(-1, -2) if transposed else weight


def blocks(rows, counts):
    return np.split(rows, np.cumsum(counts)[:-1])


def regrouped(rows, counts):
    """Rows in blocks of counts[i][j], from the order (i, j) to the order (j, i)."""
    runs = blocks(rows, counts.ravel())
    return np.concatenate([runs[index] for index in np.arange(counts.size).reshape(counts.shape).T.flat])


def _experts(a, rows, counts):
    weights = _oriented(a.weight, a.transpose_weight)
    return np.concatenate([product(x, w) for x, w in zip(blocks(rows, counts.sum(0)), weights, strict=True)])


def exchanged(a, rows):
    runs = blocks(rows, np.reshape(a.send_counts, (a.ep_size, -1)).sum(1))
    return np.concatenate(communicator(a.group).exchange(runs)).reshape(sum(a.recv_counts), rows.shape[1])


def _shared_expert(a):
    return None if a.mm_x is None else product(a.mm_x, _oriented(a.mm_weight, a.transpose_mm_weight))


def all_to_all_v_grouped_matmul(a):
    counts = np.reshape(a.recv_counts, (a.ep_size, -1))
    permuted = regrouped(exchanged(a, a.x), counts)
    return _experts(a, permuted, counts), _shared_expert(a), permuted


def grouped_matmul_all_to_all_v(a):
    counts = np.reshape(a.send_counts, (a.ep_size, -1))
    return exchanged(a, regrouped(cast(_experts(a, a.x, counts), a.y.dtype), counts.T)), _shared_expert(a)


def matmul_all_to_all(a):
    comm = communicator(a.group)
    term = plus(product(a.x1, _oriented(a.x2, a.transpose_x2)), a.bias)
    return np.concatenate(comm.all_to_all(np.split(term, comm.size, 1)))


def all_to_all_matmul(a):
    comm = communicator(a.group)
    joined = np.concatenate(comm.all_to_all(np.split(a.x1, comm.size)), 1)
    return plus(product(joined, _oriented(a.x2, a.transpose_x2)), a.bias), joined


TURN = "comm_turn:int stream_mode:int"
REDUCE = f"group:str reduce_op:str {TURN}"
GATHER = f"group:str gather_index:int {TURN}"
COMM_SCALES = "comm_scale_1 comm_scale_2"
QUANT_MODE = "group_size:int comm_quant_mode:int"
ALL_REDUCES = {
    "MatmulAllReduce": REDUCE,
    "MatmulAllReduceV2": f"x3 {REDUCE}",
    "QuantMatmulAllReduce": f"x3 x2_scale {REDUCE}",
    "QuantMatmulAllReduceV2": f"x3 x2_scale x1_scale {REDUCE}",
    "QuantMatmulAllReduceV3": f"x3 x2_scale x1_scale {COMM_SCALES} {REDUCE}",
    "QuantMatmulAllReduceV4": f"x3 x1_scale x2_scale {COMM_SCALES} {REDUCE} {QUANT_MODE}",
    "WeightQuantMatmulAllReduce": f"antiquant_scale antiquant_offset x3 {REDUCE} antiquant_group_size:int",
}
for name, middle in ALL_REDUCES.items():
    kinds = {
        "Matmul": one_half_dtype,
        "Quant": refusals.quant_all_reduce_matmul,
        "Weight": refusals.weight_quant,
    }
    [rule] = [rule for prefix, rule in kinds.items() if name.startswith(prefix)]
    check = checks({"910B": (1, 8), "910D": (1, 64)}, operands_fit, rule)
    define(name, f"x1 x2 bias {middle} y:out", matmul_all_reduce, check)

V1 = checks({"910B": (2, 8), "910C": (2, 32), "910D": (2, 64)}, operands_fit, one_half_dtype, k_in_range)
V2 = checks({"910B": (2, 8), "910C": (2, 8), "910D": (2, 64)}, operands_fit, second_version, read_past_scales)
SCALED = "x1 x2 bias x1_scale x2_scale quant_scale block_size:int"
MODE = "group_size:int comm_mode:str"
define("AllGatherMatmul", f"x1 x2 bias {GATHER} y:out gather_out:out", all_gather_matmul, V1)
define("AllGatherMatmulV2", f"{SCALED} {GATHER} {MODE} y:out gather_out:out amax", all_gather_matmul, V2)
define("MatmulReduceScatter", f"x1 x2 bias {REDUCE} y:out", matmul_reduce_scatter, V1)
define("MatmulReduceScatterV2", f"{SCALED} {REDUCE} {MODE} y:out amax", matmul_reduce_scatter, V2)

ROUTED = """x weight send_counts_tensor recv_counts_tensor mm_x mm_weight group:str ep_size:int
    send_counts:ints recv_counts:ints transpose_weight:bool transpose_mm_weight:bool"""
PERMUTING = f"{ROUTED} permute:bool y:out mm_y:out permute_out:out"
EXPERTS = checks({"910C": (8, 128), "910D": (2, 64)}, refusals.routed)
define("AlltoAllvGroupedMatMul", PERMUTING, all_to_all_v_grouped_matmul, EXPERTS)
define("GroupedMatMulAlltoAllv", f"{ROUTED} y:out mm_y:out", grouped_matmul_all_to_all_v, EXPERTS)
WITH_MODE = ROUTED.replace("group:str", "group:str comm_mode:str")
define("GroupedMatMulAlltoAllvV2", f"{WITH_MODE} y:out mm_y:out", grouped_matmul_all_to_all_v, EXPERTS)

EVEN = "x1 x2 bias axes:ints group:str transpose_x1:bool transpose_x2:bool y:out"
EXCHANGE = checks({"910B": (2, 8), "910C": (2, 16), "910D": (2, 16)}, refusals.even_exchange)
define("MatmulAlltoAll", EVEN, matmul_all_to_all, EXCHANGE)
define("AlltoAllMatmul", f"{EVEN} all_to_all_out:out", all_to_all_matmul, EXCHANGE)
