"""What CANN refuses, chip by chip.

The rules follow CANN's documents and tilings. They are kept apart from the product's limits on purpose, so
that each side tests the other.
"""

import math
import os

from standin_cann.hccl import communicator
from standin_cann.memory import NZ
from standin_cann.process import CHIP, RELEASE, require

HALF = ("float16", "bfloat16")
WIDE = (*HALF, "float32")
FP8 = ("float8_e4m3fn", "float8_e5m2")
HIF8, FP4, E8M0 = "hifloat8", "float4_e2m1", "float8_e8m0"
PACKED_SCALE = ("int64", "uint64")
MAX_AXIS, MB = 65535, 1 << 20
PORT_RANGES = ("HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE")


def checks(sizes, *rules, any_size=False):
    """`sizes` has the least and the most ranks for each chip. The sizes between are powers of two."""

    def check(a):
        require(CHIP in sizes, f"This operator does not support the SoC {CHIP}.")
        require(a.reduce_op in (None, "sum"), "reduceOp must be sum.")
        require(not a.comm_turn and not a.gather_index, "commTurn and gatherIndex must be 0.")
        for name in filter(None, (a.group, a.tp_group)):
            size = communicator(name).size
            within("The rank size", size, *sizes[CHIP])
            require(
                any_size or size.bit_count() == 1, f"The rank size must be a power of two, but it is {size}."
            )
        if CHIP == "910B" and RELEASE < (9, 1):
            for variable in PORT_RANGES:
                require(variable not in os.environ, f"MC2 operators do not work with {variable}.")
        for rule in rules:
            rule(a)

    return check


def within(name, value, least, most):
    require(least <= value <= most, f"{name} should be in range [{least}, {most}], but it is {value}.")


def typed(name, tensor, *dtypes):
    """With no dtypes, the tensor must be absent. An absent one always fits."""
    if tensor:
        wanted = " or ".join(dtypes) or "absent"
        require(tensor.dtype.name in dtypes, f"{name} must be {wanted}, but it is {tensor.dtype.name}.")


def shaped(name, tensor, *shapes):
    if tensor:
        require(tensor.shape in shapes, f"The shape of {name} must be in {shapes}, but it is {tensor.shape}.")


def not_empty(a):
    require(all(a.x1.shape + a.x2.shape), "x1 and x2 must not be empty.")


def transposed(tensor):
    return min(tensor.shape[-2:]) > 1 and tensor.strides[-2] < tensor.strides[-1]


def may_be_transposed(tensor):
    return min(tensor.shape[-2:]) <= 1 or transposed(tensor)


def _ceil(size, step):
    return -(-size // step)


def _ranks(a):
    return communicator(a.group).size


def _sizes(a):
    return math.prod(a.x1.shape[:-1]), *a.x2.shape


def operands_fit(a):
    require(
        len(a.x1.shape) in (2, 3) and len(a.x2.shape) == 2, "x1 must have 2 or 3 axes and x2 must have 2."
    )
    require(a.x1.shape[-1] == a.x2.shape[0], "The k-axis of x1 and x2 must be the same.")
    require(not transposed(a.x1), "x1 must not be transposed.")
    require(not a.bias or a.bias.shape == a.x2.shape[1:], "The shape of bias must be (n).")
    require(a.y.shape[-1] == a.x2.shape[1], "The n-axis of the output and x2 must be the same.")
    shaped("x3", a.x3, a.y.shape)
    typed("x3", a.x3, a.y.dtype.name)


def one_half_dtype(a):
    dtypes = {tensor.dtype.name for tensor in (a.x1, a.x2, a.bias, a.y) if tensor}
    require(dtypes in ({"float16"}, {"bfloat16"}), "The tensors must all be float16 or all be bfloat16.")
    require(not a.x1_scale and not a.x2_scale, "float16 and bfloat16 inputs take no scale.")


def quant_all_reduce_matmul(a):
    m, k, n = _sizes(a)
    not_empty(a)
    within("The k-axis", k, 1, MAX_AXIS)
    require(n <= MAX_AXIS or may_be_transposed(a.x2), f"The n-axis must be at most {MAX_AXIS}.")
    require(a.x2_scale, "The scale of x2 must not be null.")
    if a.x1.dtype.name == "int8":
        _int8_all_reduce(a, n)
    else:
        require(CHIP == "910D" and a.group_size is not None, f"x1 must be int8, but it is {a.x1.dtype.name}.")
        typed("x2", a.x2, a.x1.dtype.name)
        typed("comm_scale_1", a.comm_scale_1)
        if _in_blocks(a):
            return
        typed("x2_scale", a.x2_scale, *(("float32",) if a.x1_scale else PACKED_SCALE))
        typed("y", a.y, *(WIDE if a.x1_scale else HALF))
        require(not a.comm_quant_mode or (a.x1.dtype.name in FP8 and a.x1_scale), "commQuantMode must be 0.")
    shaped("x2_scale", a.x2_scale, [1], [n], [1, n])
    typed("x1_scale", a.x1_scale, "float32")
    shaped("x1_scale", a.x1_scale, [m], a.x1.shape[:-1])


def _int8_all_reduce(a, n):
    typed("x2", a.x2, "int8")
    typed("bias", a.bias, "int32")
    typed("y", a.y, *HALF)
    with_float16 = ("float32",) if a.x1_scale else PACKED_SCALE
    typed("x2_scale", a.x2_scale, *(with_float16 if a.y.dtype.name == "float16" else ("bfloat16",)))
    require(bool(a.comm_scale_1) == bool(a.comm_scale_2), "Give both communication scales or neither.")
    for name in ("comm_scale_1", "comm_scale_2"):
        typed(name, a.get(name), a.y.dtype.name)
        shaped(name, a.get(name), [n], [1, n])


def _in_blocks(a):
    """Checks what the low-bit floats of 910D share, and says whether the scales are per block or MX."""
    m, k, n = _sizes(a)
    is_mx = a.x2_scale.dtype.name == E8M0
    typed("x1", a.x1, *FP8, FP4 if is_mx else HIF8)
    typed("x2", a.x2, *(FP8 if a.x1.dtype.name in FP8 else (a.x1.dtype.name,)))
    typed("bias", a.bias, "float32")
    typed("y", a.y, *WIDE)
    if not is_mx and not a.group_size:
        return False
    require(a.x1_scale and not a.comm_quant_mode, "Scales in blocks need x1_scale, and commQuantMode 0.")
    typed("x1_scale", a.x1_scale, a.x2_scale.dtype.name)
    if is_mx:
        rows = [m], a.x1.shape[:-1], a.x1.shape[-2:-1]
        shaped("x1_scale", a.x1_scale, *([*each, _ceil(k, 64), 2] for each in rows))
        shaped("x2_scale", a.x2_scale, [_ceil(k, 64), n, 2])
        if a.x1.dtype.name == FP4:
            require(may_be_transposed(a.x2), "An fp4 x2 must be transposed.")
            require(a.comm_mode or _ceil(k, 32) % 2 == 0, "fp4 needs an even number of blocks along k.")
    else:
        typed("bias", a.bias)
        typed("x2_scale", a.x2_scale, "float32")
        shaped("x1_scale", a.x1_scale, [*a.x1.shape[:-2], _ceil(a.x1.shape[-2], 128), _ceil(k, 128)])
        shaped("x2_scale", a.x2_scale, [_ceil(k, 128), _ceil(n, 128)])
    return True


def weight_quant(a):
    _, k, n = _sizes(a)
    group, scale = a.antiquant_group_size, a.antiquant_scale
    typed("x1", a.x1, *HALF)
    typed("x2", a.x2, "int8", "int4", *(("float8_e4m3fn", HIF8) if CHIP == "910D" else ()))
    for name in ("bias", "antiquant_scale", "antiquant_offset", "y"):
        typed(name, a[name], a.x1.dtype.name)
    within("The k-axis", k, 0, MAX_AXIS)
    within("The n-axis", n, 0, MAX_AXIS)
    require(scale, "antiquantScale must not be null.")
    shaped("antiquant_offset", a.antiquant_offset, scale.shape)
    if group:
        within("antiquantGroupSize", group, 32, k - 1)
        require(group % 32 == 0, "antiquantGroupSize must be a multiple of 32.")
        shaped("antiquant_scale", scale, [_ceil(k, group), n])
        step = 64 if a.x2.packed else 32
        require(CHIP != "910D" or k % step == n % step == 0, f"With groups, k and n must align to {step}.")
    else:
        shaped("antiquant_scale", scale, [1], [n], [1, n])
    per_channel = not group and scale.shape[-1] == n
    require(a.x2.format != NZ or per_channel, "An NZ weight takes only per-channel scales.")
    if "float" in a.x2.dtype.name:
        require(per_channel and not a.antiquant_offset, "A float weight takes only per-channel scales.")


def k_in_range(a):
    k = a.x1.shape[-1]
    require(256 <= k < 65535, f"The k-axis should be in range [256, 65535), but it is {k}.")


def second_version(a):
    """AllGatherMatmulV2 and MatmulReduceScatterV2."""
    gathers = "gather_out" in a
    modes = ("ai_cpu", "ccu") if CHIP == "910D" else ("aiv",)
    require(a.comm_mode in modes, f"commMode must be one of {modes}, but it is {a.comm_mode!r}.")
    require(not a.quant_scale and not a.amax, "quantScale and amaxOut must be null.")
    if a.x1.dtype.name in HALF:
        one_half_dtype(a)
    else:
        require(a.x2_scale, "The scale of x2 must not be null.")
    (_second_version_on_910d if CHIP == "910D" else _second_version_on_aiv)(a, gathers)


def _second_version_on_aiv(a, gathers):
    """The tiling checks no scale's length, and AllGather's does not check the least k."""
    not_empty(a)
    if gathers:
        within("The k-axis", a.x1.shape[-1], 1, MAX_AXIS - 1)
        typed("bias", a.bias)
    else:
        k_in_range(a)
    if a.x1.dtype.name not in HALF:
        typed("x1", a.x1, "int8", *(("int4",) if gathers else ()))
        typed("x2", a.x2, a.x1.dtype.name)
        require(not a.x2.packed or a.x2.shape[0] % 2 == a.x2.shape[1] % 2 == 0, "int4 needs even k and n.")
        typed("bias", a.bias, "float32")
        typed("y", a.y, *HALF)
        typed("x1_scale", a.x1_scale, "float32")
        typed("x2_scale", a.x2_scale, "float32", *(("int64",) if a.y.dtype.name == "float16" else ()))


def _second_version_on_910d(a, gathers):
    m, k, n = _sizes(a)
    k_in_range(a)
    require(a.block_size == 0, f"blockSize must be 0, but it is {a.block_size}.")
    if not gathers:
        within("The size of the product", m * n * a.y.dtype.itemsize, 0, 16 * 256 * MB)
    elif a.comm_mode == "ccu":
        within("The gathered size", _ranks(a) * m * k * a.x1.dtype.itemsize, 0, 63 * 256 * MB)
    if a.x2_scale and not _in_blocks(a):
        require(a.x1_scale, "The scale of x1 must not be null.")
        for name in ("x1_scale", "x2_scale"):
            typed(name, a[name], "float32")
            shaped(name, a[name], [1])


def routed(a):
    """AlltoAllvGroupedMatMul and GroupedMatMulAlltoAllv."""
    for name in ("x", "weight", "mm_x", "mm_weight", "y"):
        typed(name, a[name], *(dtype for dtype in HALF if dtype == a.x.dtype.name))
    routed_shapes(a)


def routed_shapes(a):
    dispatches = "permute" in a
    require(len(a.x.shape) == 2 and len(a.weight.shape) == 3, "gmmX must have 2 axes and gmmWeight 3.")
    experts, received = a.weight.shape[0], sum(a.recv_counts)
    require(a.x.shape[1] == a.weight.shape[2 if a.transpose_weight else 1], "H1 differs between the inputs.")
    require(a.ep_size == _ranks(a), "epWorldSize must be the size of the group.")
    within("The experts of a rank", experts, 1, 48 if dispatches else 32)
    within("The experts of all ranks", experts * a.ep_size, 1, 256)
    require(len(a.send_counts) == len(a.recv_counts) == experts * a.ep_size, "Each expert needs one count.")
    require(min(a.send_counts + a.recv_counts) >= 0, "The counts must not be negative.")
    require(sum(a.send_counts) == a.x.shape[0], "sendCounts must add up to the rows of gmmX.")
    # A rank's experts may get no row, but each rank must have tokens of its own.
    within("The rows sent", a.x.shape[0], int(dispatches), 52428799)
    within("The rows received", received, int(not dispatches), 52428799)
    within("H1", a.x.shape[1], 1, MAX_AXIS)
    within("N1", a.y.shape[1], 1, MAX_AXIS)
    require(bool(a.mm_x) == bool(a.mm_weight), "Give both mmX and mmWeight or neither.")
    if a.mm_x:
        (rows, hidden), tokens = a.mm_x.shape, a.x.shape[0] if dispatches else received
        require(hidden == a.mm_weight.shape[a.transpose_mm_weight], "H2 differs between the inputs.")
        within("H2", hidden, 1, 12288)
        within("N2", a.mm_y.shape[1], 1, MAX_AXIS)
        require(rows and (dispatches or tokens % rows == 0), "The rows received must be a multiple of BS.")
        within("The top-k", tokens // rows, 2, 8)
    if RELEASE < (9,):
        row_bytes = 2 * (a.x if dispatches else a.y).shape[1]
        for counts in (a.send_counts, a.recv_counts):
            for start in range(0, len(counts), experts):
                within("A pair's traffic", sum(counts[start : start + experts]) * row_bytes, 2 * MB, 100 * MB)


def even_exchange(a):
    """MatmulAlltoAll and AlltoAllMatmul."""
    exchanges_first = "all_to_all_out" in a
    k, n = a.x2.shape[::-1] if a.transpose_x2 else a.x2.shape
    require(k == a.x1.shape[1] * (_ranks(a) if exchanges_first else 1), "The k-axis of x2 does not fit x1.")
    typed("x1", a.x1, *HALF)
    typed("x2", a.x2, a.x1.dtype.name)
    shaped("bias", a.bias, [n])
    within("The k-axis", k, 0, 35000 if exchanges_first and CHIP == "910B" else MAX_AXIS)
    require(exchanges_first or CHIP != "910B" or n <= 368640, "The n-axis must be at most 368640.")
    if CHIP == "910D":
        typed("bias", a.bias, a.x1.dtype.name, "float32")
    else:
        typed("bias", a.bias, bias_beside(a.x1))
        require(not transposed(a.x2), "x2 must be contiguous.")


def bias_beside(x):
    return "float16" if x.dtype.name == "float16" else "float32"


def grouped(a):
    """GroupedMatMulAllReduce."""
    within("splitItem", a.split_item, 0, 3)
    within("The number of groups", len(a.weight), 1, 64)
    require(not a.bias or len(a.bias) == len(a.weight), "Each weight needs one bias.")
    if a.split_item % 2:
        require(len(a.x) == 1 and len(a.group_list or ()) == len(a.weight), "One x needs a groupList.")
        require(a.group_list == sorted(a.group_list), "groupList must hold running totals.")
        require(a.group_list[-1] == a.x[0].shape[0], "groupList must end at the rows of x.")
    else:
        require(len(a.x) == len(a.weight) and not a.group_list, "Each weight needs one x, and no groupList.")
    for index, weight in enumerate(a.weight):
        x, bias = a.x[index % len(a.x)], a.bias and a.bias[index]
        require(len(weight.shape) == 2 and x.shape[-1] == weight.shape[0], "A weight must be (k, n).")
        within("The axes of x", len(x.shape), 2, 2 if a.split_item else 6)
        within("The last axis", max(x.shape[-1], weight.shape[-1]), 0, MAX_AXIS)
        typed("x", x, *HALF)
        typed("weight", weight, x.dtype.name)
        typed("bias", bias, bias_beside(x))
        shaped("bias", bias, weight.shape[1:])


def two_groups(a):
    require(a.group != a.tp_group, "groupEp and groupTp must differ.")
    require((a.ep_size, a.tp_size) == (_ranks(a), communicator(a.tp_group).size), "A world size is wrong.")
    within("The shard type", a.shard_type, 0, 1)


def sharded_experts(a):
    """AlltoAllAllGatherBatchMatMul."""
    two_groups(a)
    within("actType", a.activation, 0, 4)
    require(a.activation or not a.feature, "y3 needs an activation.")
    experts, hidden, n = a.weight.shape
    within("E", a.x.shape[0], 2, 512)
    within("E/ep", experts, 1, 32)
    require(a.x.shape[0] == experts * a.ep_size, "E must be ep times the experts of weight.")
    require(hidden == a.x.shape[2] * (1 if a.shard_type else a.tp_size), "H differs between the inputs.")
    within("H", hidden, 1, MAX_AXIS)
    within("M/tp", n, 1, MAX_AXIS)
    typed("x", a.x, *HALF)
    typed("weight", a.weight, a.x.dtype.name)
    typed("bias", a.bias, bias_beside(a.x))
    shaped("bias", a.bias, [experts, n], [experts, 1, n])


def dequantised_sum(a):
    """QuantAllReduce and QuantReduceScatter, which share one tiling."""
    *rows, hidden = a.x.shape
    within("The axes of x", len(a.x.shape), 2, 3)
    within("H", hidden, 1024, 8192)
    require(hidden % 128 == 0, "H must be a multiple of 128.")
    require(all(rows) and math.prod(rows) % _ranks(a) == 0, "B*S must be a positive multiple of the ranks.")
    typed("scales", a.scales, "float32", E8M0)
    is_mx = a.scales.dtype.name == E8M0
    typed("x", a.x, *FP8, *(() if is_mx else ("int8", HIF8)))
    shaped("scales", a.scales, [*rows, hidden // 64, 2] if is_mx else [*rows, hidden // 128])


def lookup(a):
    """EngramFetch and EngramFetchGrad."""
    typed("indices", a.indices, "int32")
    within("The axes of indices", len(a.indices.shape), 1, 1)
    require(not a.capacity or a.indices.shape[0] <= a.capacity, "The ids exceed num_max_tokens_per_rank.")
    if a.grad:
        typed("grad_fetched", a.grad, a.sums.dtype.name)
        shaped("grad_fetched", a.grad, [a.indices.shape[0], a.sums.shape[1]])
