"""The MC2 symbols that torch_npu binds."""

import ml_dtypes
import numpy as np

from standin_cann.aclnn import Arguments, define
from standin_cann.hccl import communicator
from standin_cann.matmuls import factors, plus, product, scaled_product, truncated, weight_quant_product
from standin_cann.memory import cast, widened
from standin_cann.process import CHIP, require

TILE = 128


def checks(chips, *rules):
    def check(a):
        require(CHIP in chips.split(), f"This operator does not support the SoC {CHIP}.")
        require(a.reduce_op in (None, "sum"), "reduceOp must be sum.")
        require(not a.comm_turn and not a.gather_index, "commTurn and gatherIndex must be 0.")
        communicator(a.group)
        for rule in rules:
            rule(a)

    return check


def operands_fit(a):
    require(
        len(a.x1.shape) in (2, 3) and len(a.x2.shape) == 2, "x1 must have 2 or 3 axes and x2 must have 2."
    )
    require(a.x1.shape[-1] == a.x2.shape[0], "The k-axis of x1 and x2 must be the same.")
    require(not a.bias or a.bias.shape == a.x2.shape[1:], "The shape of bias must be (n).")
    require(a.y.shape[-1] == a.x2.shape[1], "The n-axis of the output and x2 must be the same.")
    require(not a.x3 or a.x3.shape == a.y.shape, "x3 must have the shape of the output.")
    if not a.x2_scale and not a.antiquant_scale:
        dtypes = {tensor.dtype.name for tensor in (a.x1, a.x2, a.bias, a.x3, a.y) if tensor}
        require(dtypes in ({"float16"}, {"bfloat16"}), "The tensors must all be float16 or all be bfloat16.")


def k_in_range(a):
    k = a.x1.shape[-1]
    require(256 <= k < 65535, f"The k-axis should be in range [256, 65535), but it is {k}.")


def comm_mode_fits(a):
    modes = ("ai_cpu", "ccu") if CHIP == "910D" else ("aiv",)
    require(a.comm_mode in modes, f"commMode must be one of {modes}, but it is {a.comm_mode!r}.")


def counts_fit(a):
    experts = a.weight.shape[0] * a.ep_size
    require(a.ep_size == communicator(a.group).size, "epWorldSize must be the size of the group.")
    require(len(a.send_counts) == len(a.recv_counts) == experts, "The counts need one entry per expert.")
    require(min(a.send_counts + a.recv_counts) >= 0, "The counts must not be negative.")
    require(sum(a.send_counts) == a.x.shape[0], "sendCounts must add up to the rows of gmmX.")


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


def _per_tensor(a):
    return a.x1_scale is not None and a.x1_scale.shape == a.x2_scale.shape == (1,)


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
    return communicator(a.group).reduce_scatter(cast(_local_product(a, bias_first=False), a.y.dtype))


def _oriented(weight, transposed):
    return weight.swapaxes(-1, -2) if transposed else weight


def _blocks(rows, counts):
    return np.split(rows, np.cumsum(counts)[:-1])


def _regrouped(rows, counts):
    """Rows in blocks of counts[i][j], from the order (i, j) to the order (j, i)."""
    blocks = _blocks(rows, counts.ravel())
    return np.concatenate([blocks[index] for index in np.arange(counts.size).reshape(counts.shape).T.flat])


def _experts(a, rows, counts):
    weights = _oriented(a.weight, a.transpose_weight)
    return np.concatenate([product(x, w) for x, w in zip(_blocks(rows, counts.sum(0)), weights, strict=True)])


def _exchanged(a, rows):
    blocks = _blocks(rows, np.reshape(a.send_counts, (a.ep_size, -1)).sum(1))
    return np.concatenate(communicator(a.group).exchange(blocks)).reshape(sum(a.recv_counts), rows.shape[1])


def _shared_expert(a):
    return None if a.mm_x is None else product(a.mm_x, _oriented(a.mm_weight, a.transpose_mm_weight))


def all_to_all_v_grouped_matmul(a):
    counts = np.reshape(a.recv_counts, (a.ep_size, -1))
    permuted = _regrouped(_exchanged(a, a.x), counts)
    return _experts(a, permuted, counts), _shared_expert(a), permuted


def grouped_matmul_all_to_all_v(a):
    counts = np.reshape(a.send_counts, (a.ep_size, -1))
    return _exchanged(a, _regrouped(cast(_experts(a, a.x, counts), a.y.dtype), counts.T)), _shared_expert(a)


def matmul_all_to_all(a):
    comm = communicator(a.group)
    term = plus(product(a.x1, _oriented(a.x2, a.transpose_x2)), a.bias)
    return np.concatenate(comm.all_to_all(np.split(term, comm.size, 1)))


def all_to_all_matmul(a):
    comm = communicator(a.group)
    joined = np.concatenate(comm.all_to_all(np.split(a.x1, comm.size)), 1)
    return plus(product(joined, _oriented(a.x2, a.transpose_x2)), a.bias), joined


EVERY_CHIP = "910B 910C 910D"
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
    define(name, f"x1 x2 bias {middle} y:out", matmul_all_reduce, checks("910B 910D", operands_fit))

V1 = checks(EVERY_CHIP, operands_fit, k_in_range)
V2 = checks(EVERY_CHIP, operands_fit, k_in_range, comm_mode_fits)
SCALED = "x1 x2 bias x1_scale x2_scale quant_scale block_size:int"
MODE = "group_size:int comm_mode:str"
define("AllGatherMatmul", f"x1 x2 bias {GATHER} y:out gather_out:out", all_gather_matmul, V1)
define("AllGatherMatmulV2", f"{SCALED} {GATHER} {MODE} y:out gather_out:out amax", all_gather_matmul, V2)
define("MatmulReduceScatter", f"x1 x2 bias {REDUCE} y:out", matmul_reduce_scatter, V1)
define("MatmulReduceScatterV2", f"{SCALED} {REDUCE} {MODE} y:out amax", matmul_reduce_scatter, V2)

ROUTED = """x weight send_counts_tensor recv_counts_tensor mm_x mm_weight group:str ep_size:int
    send_counts:ints recv_counts:ints transpose_weight:bool transpose_mm_weight:bool"""
PERMUTING = f"{ROUTED} permute:bool y:out mm_y:out permute_out:out"
EXPERTS = checks("910C 910D", counts_fit)
define("AlltoAllvGroupedMatMul", PERMUTING, all_to_all_v_grouped_matmul, EXPERTS)
define("GroupedMatMulAlltoAllv", f"{ROUTED} y:out mm_y:out", grouped_matmul_all_to_all_v, EXPERTS)

EVEN = "x1 x2 bias axes:ints group:str transpose_x1:bool transpose_x2:bool y:out"
define("MatmulAlltoAll", EVEN, matmul_all_to_all, checks(EVERY_CHIP))
define("AlltoAllMatmul", f"{EVEN} all_to_all_out:out", all_to_all_matmul, checks(EVERY_CHIP))


def grouped_matmul_all_reduce(a):
    lefts = np.split(a.x[0], a.group_list[:-1]) if a.split_item % 2 else a.x
    terms = [plus(product(x, a.weight[i]), a.bias and a.bias[i]) for i, x in enumerate(lefts)]
    return tuple(
        map(communicator(a.group).all_reduce, [np.concatenate(terms)] if a.split_item >= 2 else terms)
    )


def all_to_all_all_gather_batch_matmul(a):
    received = np.stack(communicator(a.group).all_to_all(np.split(a.x, a.ep_size)), 1)
    joined = np.concatenate(communicator(a.tp_group).all_gather(received), 2 if a.shard_type else 3)
    tokens = joined.reshape(len(joined), -1, joined.shape[-1])
    v = plus(product(tokens, a.weight), None if a.bias is None else a.bias.reshape(len(tokens), 1, -1))
    gates = (np.inf, 1.5957691 * (v + 0.044715 * v**3), v, np.where(v > 0, np.inf, -np.inf), 1.702 * v)
    with np.errstate(over="ignore"):
        return v / (1 + np.exp(-gates[a.activation])), tokens, v


# Only a direct C call reaches these two.
LISTS = "x:tensors weight:tensors bias:tensors group_list:ints split_item:int"
define("GroupedMatMulAllReduce", f"{LISTS} {REDUCE} y:outs", grouped_matmul_all_reduce)
SHARDED = "x weight bias group:str tp_group:str ep_size:int tp_size:int shard_type:int activation:int"
define(
    "AlltoAllAllGatherBatchMatMul",
    f"{SHARDED} y:out gather_out:out feature:out",
    all_to_all_all_gather_batch_matmul,
)
