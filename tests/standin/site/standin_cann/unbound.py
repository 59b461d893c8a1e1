"""The MC2 symbols that torch_npu does not bind. The packages and the C++ runner reach them."""

import math
from collections import Counter

import numpy as np

from standin_cann import refusals
from standin_cann.aclnn import Arguments, define
from standin_cann.fused import REDUCE, matmul_all_reduce
from standin_cann.hccl import communicator
from standin_cann.matmuls import plus, product
from standin_cann.memory import cast, widened
from standin_cann.process import require
from standin_cann.refusals import checks, shaped, typed, within

_window_messages = Counter()
# Each communicator's Engram table, which lives in host memory. Every rank keeps a copy of all the shards.
tables = {}


def grouped_matmul_all_reduce(a):
    lefts = np.split(a.x[0], a.group_list[:-1]) if a.split_item % 2 else a.x
    terms = [plus(product(x, a.weight[i]), a.bias[i] if a.bias else None) for i, x in enumerate(lefts)]
    return tuple(
        map(communicator(a.group).all_reduce, [np.concatenate(terms)] if a.split_item >= 2 else terms)
    )


def drop_storage_offset(a):
    """A defect of CANN: a single x is cut from the start of its storage."""
    if a.split_item % 2:
        a.x[0].offset = 0


def all_to_all_all_gather_batch_matmul(a):
    received = np.stack(communicator(a.group).all_to_all(np.split(a.x, a.ep_size)), 1)
    joined = np.concatenate(communicator(a.tp_group).all_gather(received), 2 if a.shard_type else 3)
    tokens = joined.reshape(len(joined), -1, joined.shape[-1])
    v = plus(product(tokens, a.weight), None if a.bias is None else a.bias.reshape(len(tokens), 1, -1))
    if a.activation in (0, 3):
        return np.maximum(v, 0) if a.activation else v, tokens, v
    gates = {1: 1.5957691 * (v + 0.044715 * v**3), 2: v, 4: 1.702 * v}
    return v / (1 + np.exp(-gates[a.activation])), tokens, v


def batch_matmul_reduce_scatter_all_to_all(a):
    terms = cast(product(a.x, a.weight), a.y.dtype)
    by_peer = np.stack(np.split(terms, a.ep_size, 1))
    shards = np.stack(np.split(by_peer, a.tp_size, 2 if a.shard_type else 3))
    [own] = communicator(a.tp_group).reduce_scatter(shards)
    biased = plus(widened(own), None if a.bias is None else a.bias.reshape(len(terms), 1, -1))
    return np.concatenate(communicator(a.group).all_to_all(list(biased)))


def scattered_experts(a):
    refusals.two_groups(a)
    (experts, rows, k), hidden = a.x.shape, a.weight.shape[2]
    shaped("weight", a.weight, [experts, k, hidden])
    within("E", experts * a.ep_size, 2, 512)
    within("E/ep", experts, 1, 32)
    within("H", hidden, 1, refusals.MAX_AXIS)
    within("M/tp", k, 1, refusals.MAX_AXIS)
    require(rows and rows % a.ep_size == 0, "The rows of x must be a positive multiple of ep.")
    require((rows // a.ep_size if a.shard_type else hidden) % a.tp_size == 0, "The axis must divide by tp.")
    typed("x", a.x, *refusals.HALF)
    typed("weight", a.weight, a.x.dtype.name)
    typed("bias", a.bias, refusals.bias_beside(a.x))
    shaped("bias", a.bias, [experts, a.y.shape[2]], [experts, 1, a.y.shape[2]])


def matmul_all_reduce_add_rms_norm(a):
    total = matmul_all_reduce(Arguments(a, y=a.residual))
    y = widened(total).reshape(a.residual.shape) + widened(a.residual)
    return y, y / np.sqrt(np.square(y).mean(-1, keepdims=True) + np.float32(a.epsilon)) * widened(a.gamma)


def normed_sum(product_rule):
    def rule(a):
        for each in (refusals.operands_fit, product_rule):
            each(Arguments(a, y=a.norm))
        require(a.x1.shape[-1], "The k-axis must not be 0.")
        require(0 < a.epsilon < 1, f"epsilon must lie in (0, 1), but it is {a.epsilon}.")
        within("The axes of residual", len(a.residual.shape), 3, 3)
        require(math.prod(a.residual.shape[:2]) == math.prod(a.x1.shape[:-1]), "b*s must be the rows of x1.")
        shaped("gamma", a.gamma, a.x2.shape[1:])
        for name in ("residual", "gamma"):
            typed(name, a[name], a.norm.dtype.name)

    return rule


def dequantised_sum(a):
    """Any other collective on the communicator overwrites the flags, and then no rank waits for its peers."""
    comm = communicator(a.group)
    scales = widened(a.scales).reshape(*a.x.shape[:-1], -1)
    term = a.x.astype(np.float32) * scales.repeat(a.x.shape[-1] // scales.shape[-1], -1)
    if comm.messages == _window_messages[comm.name]:
        term = comm.all_reduce(term)
        _window_messages[comm.name] = comm.messages
    return term if term.size == a.y.size else np.split(term.ravel(), comm.size)[comm.rank]


def engram_fetch(a):
    """A defect of CANN: the row of an id that nobody owns is not written."""
    table = tables[a.group].view(a.y.dtype)
    owned = (a.indices >= 0) & (a.indices < len(table))
    a.y[owned] = table[a.indices[owned]]
    return a.y


def engram_fetch_grad(a):
    comm = communicator(a.group)
    rows = len(tables[a.group]) // comm.size
    ids = np.concatenate(comm.exchange([a.indices] * comm.size)).astype(np.int64) - comm.rank * rows
    grads = np.concatenate(comm.exchange([a.grad] * comm.size)).reshape(len(ids), a.grad.shape[1])
    own = (ids >= 0) & (ids < rows)
    distinct, places = np.unique(ids[own], return_inverse=True)
    sums = np.zeros(a.sums.shape, np.float32)
    np.add.at(sums, places, widened(grads[own]))
    a.entries[: len(distinct)] = distinct
    return sums, a.entries, np.array([len(distinct)])


define(
    "GroupedMatMulAllReduce",
    f"x:tensors weight:tensors bias:tensors group_list:ints split_item:int {REDUCE} y:outs",
    grouped_matmul_all_reduce,
    checks({"910B": (2, 8)}, refusals.grouped, drop_storage_offset),
)
define(
    "AlltoAllAllGatherBatchMatMul",
    """x weight bias group:str tp_group:str ep_size:int tp_size:int shard_type:int activation:int
    y:out gather_out:out feature:out""",
    all_to_all_all_gather_batch_matmul,
    checks({"910C": (2, 32)}, refusals.sharded_experts),
)
define(
    "BatchMatMulReduceScatterAlltoAll",
    "x weight bias group:str tp_group:str ep_size:int tp_size:int shard_type:int y:out",
    batch_matmul_reduce_scatter_all_to_all,
    checks({"910C": (2, 32)}, scattered_experts),
)
for kind, scales, last, product_rule in (
    ("", "", "", refusals.one_half_dtype),
    ("Quant", "x2_scale", "", refusals.quant_all_reduce_matmul),
    ("WeightQuant", "antiquant_scale antiquant_offset", "antiquant_group_size:int", refusals.weight_quant),
):
    for place, residual, y in (("", "residual", "y:out"), ("Inplace", "residual:out", "")):
        define(
            f"{place}{kind}MatmulAllReduceAddRmsNorm",
            f"x1 x2 bias {scales} {residual} gamma epsilon:double {REDUCE} {last} {y} norm:out",
            matmul_all_reduce_add_rms_norm,
            checks({"910B": (1, 8)}, normed_sum(product_rule)),
        )

# The C signatures of the rest change between releases. These are our own, and only the packages use them.
define(
    "QuantAllReduce QuantReduceScatter",
    "x scales group:str reduce_op:str y:out",
    dequantised_sum,
    checks({"910D": (2, 8)}, refusals.dequantised_sum),
)
LOOKUP = checks({"910D": (2, 1024)}, refusals.lookup, any_size=True)
define("EngramFetch", "indices group:str capacity:int y:out", engram_fetch, LOOKUP)
define(
    "EngramFetchGrad",
    "indices grad group:str sums:out entries:out count:out",
    engram_fetch_grad,
    LOOKUP,
)
