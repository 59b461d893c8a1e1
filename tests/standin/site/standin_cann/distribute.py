"""MoE dispatch and combine. The opaque outputs have each chip's layout, and the padding is spoiled."""

import io

import ml_dtypes
import numpy as np

from standin_cann import distribute_refusals as refusals
from standin_cann.aclnn import define
from standin_cann.hccl import communicator
from standin_cann.memory import cast, widened
from standin_cann.process import CHIP

MX_ELEMENTS = {3: ml_dtypes.float8_e5m2, 4: ml_dtypes.float8_e4m3fn}
LARGEST = {"int8": 127, "hifloat8": 32768, "float4_e2m1": 6, "float4_e1m2": 1.75}


def _largest(dtype):
    return np.float32(LARGEST.get(np.dtype(dtype).name) or ml_dtypes.finfo(dtype).max)


def _codes(values, dtype):
    if dtype == np.int8:
        return np.rint(values.astype(np.float16)).clip(-128, 127).astype(dtype)
    return values.clip(-_largest(dtype), _largest(dtype)).astype(dtype)


def _in_blocks(row, width, dtype, is_mx=False):
    """The codes of a row, and one scale for each block."""
    blocks = np.split(row, range(width, len(row), width))
    peaks = np.array([np.abs(block).max() for block in blocks])
    if is_mx:
        exponents = np.where(peaks > 0, np.frexp(peaks)[1] - np.frexp(_largest(dtype))[1], -127)
        scales = np.ldexp(np.float32(1), exponents.clip(-127))
    else:
        scales = peaks / _largest(dtype)
    return _codes(row / scales.repeat(width)[: len(row)], dtype), scales


def _packed(a, token, scale_row):
    """A token as it travels, and its scales."""
    if not a.quant_mode:
        return a.x[token], None if a.scales is None else a.scales[token]
    row, dtype = widened(a.x[token]), a.expand_x.dtype
    if a.scales is not None:
        row = row * (a.scales[scale_row] if a.scales.ndim == 2 else a.scales)
    if a.quant_mode == 1:
        return _codes(row, dtype), None
    codes, scales = _in_blocks(row, {2: len(row), 3: 128, 4: 32}[a.quant_mode], dtype, a.quant_mode == 4)
    if a.quant_mode == 4:
        scales = np.append(scales, np.float32([2.0**-127] * (len(scales) % 2)))
    return codes, scales.astype(a.dynamic_scales.dtype)


def _exchange(comm, outgoing):
    """Each message is a list of arrays. They come back as bytes, with the rank that sent them."""
    blocks = []
    for messages in outgoing:
        stream = io.BytesIO()
        for part in (part for message in messages for part in message):
            np.save(stream, np.frombuffer(np.asarray(part).tobytes(), np.uint8))
        blocks.append(np.frombuffer(stream.getvalue(), np.uint8))
    for source, block in enumerate(comm.exchange(blocks)):
        stream = io.BytesIO(block.tobytes())
        while stream.tell() < len(block):
            yield (
                source,
                np.load(stream).view(np.int64).tolist(),
                np.load(stream),
                np.load(stream),
                np.load(stream),
            )


def _active(a):
    mask = np.ones(a.ids.shape, bool) if a.mask is None else a.mask
    return np.broadcast_to(mask.reshape(len(a.ids), -1), a.ids.shape)


def _has_sender_layout(a):
    return CHIP == "910B" and a.comm_alg != "hierarchy"


def _spoiled(output):
    return (
        np.full(output.nbytes, 0xFF if "float4" not in output.dtype.name else 7, np.uint8)
        .view(output.dtype)
        .reshape(output.shape)
    )


def dispatch(a):
    comm, active, top_k = communicator(a.group), _active(a), a.ids.shape[1]
    shared, per_rank = a.shared * bool(a.shared_ranks), a.experts // (a.ranks - a.shared_ranks)
    outgoing = [[] for _ in range(a.ranks)]
    rows, scales, assist, weights = map(_spoiled, (a.expand_x, a.dynamic_scales, a.assist, a.expand_scales))

    def send(target, local, token, k, scale_row, weight):
        row, row_scales = _packed(a, token, scale_row)
        outgoing[target].append(
            [np.int64([local, token, k]), row, b"" if row_scales is None else row_scales, np.float32(weight)]
        )

    for token, k in np.argwhere(active & (a.ids < a.experts)):
        expert, weight = a.ids[token, k], 0 if a.weights is None else a.weights[token, k]
        if _has_sender_layout(a):
            assist[token * top_k + k] = (active & (a.ids == expert))[:token].sum()
        send(a.shared_ranks + expert // per_rank, expert % per_rank, token, k, shared + expert, weight)
    for number in range(shared):
        copies = a.shared_ranks // shared
        for token in np.flatnonzero(active.any(1)):
            send(number * copies + a.rank % copies, 0, token, top_k + number, number, np.nan)

    way = -1 if a.comm_alg == "hierarchy" else 1
    arrived = sorted(
        _exchange(comm, outgoing), key=lambda each: (each[1][0], way * each[0], way * each[1][1])
    )
    counts = np.zeros((len(a.token_nums), a.ranks), np.int64)
    for place, (source, (local, token, k), row, row_scales, weight) in enumerate(arrived):
        counts[local, source] += 1
        rows[place] = row.view(rows.dtype)
        if a.quant_mode > 1 or (not a.quant_mode and a.scales is not None):
            scales[place : place + 1] = row_scales.view(scales.dtype)
        if a.weights is not None and (a.comm_alg == "hierarchy" or CHIP == "910D"):
            weights[place] = weight.view(np.float32)[0]
        if not _has_sender_layout(a):
            assist[3 * place : 3 * place + 3] = source, token, k
    a.recv_counts[: counts.size] = counts.cumsum()
    token_nums = counts.sum(1) if a.count_type else counts.sum(1).cumsum()
    return rows, scales, assist, token_nums, a.recv_counts, a.tp_counts, weights


def _returning(a, row):
    """What the receiver decodes."""
    if a.comm_quant_mode in MX_ELEMENTS:
        codes, scales = _in_blocks(widened(row), 32, MX_ELEMENTS[a.comm_quant_mode], is_mx=True)
        return widened(codes) * scales.repeat(32)[: len(row)]
    if a.comm_quant_mode:
        codes, scales = _in_blocks(widened(row), 8, np.int8)
        row = cast(codes * widened(cast(scales, row.dtype)).repeat(8)[: len(row)], row.dtype)
    return widened(row)


def _results(a):
    """The weighted result of each pair that returns, by token and k."""
    per_rank, top_k = a.experts // (a.ranks - a.shared_ranks), a.ids.shape[1]
    ends = a.send_counts[: (1 if a.rank < a.shared_ranks else per_rank) * a.ranks]
    outgoing = [[] for _ in range(a.ranks)]
    for place in range(ends[-1]):
        if _has_sender_layout(a):
            block = np.searchsorted(ends, place, "right")
            source, label = (
                block % a.ranks,
                [a.rank * per_rank + block // a.ranks, place - np.append(0, ends)[block]],
            )
        else:
            source, *label = a.assist[3 * place : 3 * place + 3]
        weight = a.expand_scales[place : place + 1] if a.comm_alg == "hierarchy" else b""
        outgoing[source].append([np.int64(label), _returning(a, a.expand_x[place]), weight, b""])
    pairs = {
        (a.ids[token, k], a.assist[token * top_k + k]): (token, k) for token, k in np.argwhere(_active(a))
    }
    results = {}
    for _, label, row, weight, _ in _exchange(communicator(a.group), outgoing):
        token, k = pairs[tuple(label)] if _has_sender_layout(a) else label
        factor = (
            1 if k >= top_k else weight.view(np.float32) if a.comm_alg == "hierarchy" else a.weights[token, k]
        )
        results[token, k] = row.view(np.float32) * factor
    return results


def _sums(a):
    results = _results(a)
    for token, k in np.argwhere(_active(a) & (a.ids >= a.experts + a.zero)):
        row, constant = widened(a.ori_x[token]), a.ids[token, k] - a.experts - a.zero - a.copies
        if constant >= 0:
            logits = np.array([row @ widened(alpha[constant]) for alpha in (a.alpha_1, a.alpha_2)])
            shares = np.exp(logits - logits.max())
            row = (shares[0] * row + shares[1] * widened(a.v[constant])) / shares.sum()
        results[token, k] = row * a.weights[token, k]
    total = np.zeros((len(a.ids), a.expand_x.shape[1]), np.float32)
    for (token, _), row in sorted(results.items(), key=lambda each: each[0]):
        total[token] += row
    total[~_active(a).any(1)] = np.nan
    return total if a.shared_x is None else total + widened(a.shared_x).reshape(total.shape)


def combine_add_rms_norm(a):
    total = _sums(a)[:, None] + widened(a.residual)
    rstd = 1 / np.sqrt((total * total).mean(-1, keepdims=True) + np.float32(a.eps))
    return widened(cast(total * rstd, a.y.dtype)) * widened(a.gamma), rstd, total


EP = """group:str ranks:int rank:int experts:int tp_name:str tp_ranks:int tp_rank:int shard_type:int
    shared:int shared_ranks:int"""
SPECIAL = "zero:int copies:int const:int"
RESULTS = "expand_x ids assist send_counts weights"
OPTIONAL = """tp_counts mask activation_scale weight_scale group_list expand_scales shared_x elastic
    ori_x alpha_1 alpha_2 v"""
RETURN = f"{EP} global_bs:int out_dtype:int comm_quant_mode:int group_list_type:int comm_alg:str"
define(
    "MoeDistributeDispatchV4",
    f"""x ids scales mask weights elastic performance {EP} quant_mode:int global_bs:int count_type:int
    comm_alg:str {SPECIAL} expand_x:out dynamic_scales:out assist:out token_nums:out recv_counts:out
    tp_counts:out expand_scales:out""",
    dispatch,
    refusals.dispatch,
)
define(
    "MoeDistributeCombineV4",
    f"{RESULTS} {OPTIONAL} performance {RETURN} {SPECIAL} y:out",
    _sums,
    refusals.combine,
)
define(
    "MoeDistributeCombineAddRmsNormV2",
    f"{RESULTS} residual gamma {OPTIONAL} {RETURN} eps:float {SPECIAL} y:out rstd:out total:out",
    combine_add_rms_norm,
    refusals.combine_add_rms_norm,
)
