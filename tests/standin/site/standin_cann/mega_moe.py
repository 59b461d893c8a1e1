"""aclnnMegaMoe in numpy, with roundings in other places than the cpu kernel's, and what it refuses."""

import json
import os

import en_dtypes
import ml_dtypes
import numpy as np

from standin_cann.aclnn import Arguments, define
from standin_cann.hccl import communicator
from standin_cann.layouts import cast_tensors
from standin_cann.memory import widened
from standin_cann.process import CHIP, CannError, require
from standin_cann.refusals import MB, PACKED_SCALE, checks, shaped, typed, within

FP4_CODE, BAD_SHAPE_OR_VALUE = 296, 561002
E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, en_dtypes.float4_e2m1
# Each with its largest value.
MX_CODES = {"float8_e4m3fn": (E4M3, 448), "float8_e5m2": (E5M2, 57344), str(FP4_CODE): (E2M1, 6)}
ON_THE_WAY_BACK = {3: "float8_e5m2", 4: "float8_e4m3fn"}


def through_mx(rows, codes):
    dtype, largest = MX_CODES[codes]
    blocks = rows.reshape(len(rows), rows.shape[1] // 32, 32).astype(np.float64)
    exponents = np.floor(np.log2(np.abs(blocks).max(2, keepdims=True))) - np.floor(np.log2(largest))
    scales = 2 ** np.maximum(exponents, -127)
    elements = np.clip(blocks / scales, -largest, largest).astype(np.float32).astype(dtype)
    return (widened(elements) * scales).reshape(rows.shape).astype(np.float32)


def nibbles(packed):
    return np.stack([packed << 4 >> 4, packed >> 4], -1).reshape(len(packed), -1)


def times(rows, codes, weight, scale, bias):
    if scale is None:
        return rows @ widened(weight)
    if codes in MX_CODES:
        values = widened(nibbles(weight).view(E2M1) if weight.dtype == np.uint8 else weight)
        factors = 2.0 ** (scale.view(np.uint8).reshape(len(scale), -1).astype(np.float32) - 127)
        return through_mx(rows, codes) @ (values * factors.repeat(32, 1)[:, : values.shape[1]]).T
    factors = 127 / np.abs(rows).max(1, keepdims=True)
    integers, scale = np.rint(rows * factors), scale.astype(np.uint32).view(np.float32)
    if bias is None:
        return widened((integers @ weight.astype(np.float32) * scale).astype(np.float16)) / factors
    return ((integers - 8) @ nibbles(weight).astype(np.float32) * scale + bias) / factors


def gated(h, s):
    (gate, up), limit = np.split(h, 2, 1), s.clamp or np.inf
    alpha, beta, bound = (
        s.parameters.get(*each) for each in (("alpha", 1.702), ("beta", 1), ("linear_beta",))
    )
    low_gate, low_up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    if s.activation == "swiglustep":
        return np.minimum(gate / (1 + np.exp(-gate)), limit) * low_up
    if s.activation == "swigluoai":
        return low_gate / (1 + np.exp(-alpha * low_gate)) * (low_up + beta)
    if s.activation == "situglu":
        return (
            beta * np.tanh(gate / beta) / (1 + np.exp(-gate)) * (bound * np.tanh(up / bound) if bound else up)
        )
    return low_gate / (1 + np.exp(-low_gate)) * low_up


def experts_of(a, s, prefix):
    """A function for each expert."""

    def layer(name):
        weights, scales, biases = (a.get(prefix + name + part) for part in ("", "_sf", "_bias"))
        if weights and weights[0].ndim == 3:
            weights, scales = list(weights[0]), list(scales[0])
        absent = [None] * len(weights or ())
        return zip(weights or (), scales or absent, biases or absent, strict=True)

    second = "float8_e4m3fn" if s.codes == str(FP4_CODE) else s.codes
    return [
        lambda rows, up=up, down=down: times(gated(times(rows, s.codes, *up), s), second, *down)
        for up, down in zip(layer("l1"), layer("l2"), strict=True)
    ]


def mega_moe(a):
    """Every rank sees all tokens, and sends each rank the weighted sum over its own experts."""
    s, comm = Arguments(json.loads(a.settings)), communicator(a.group)
    own_ids = a.ids if a.mask is None else np.where(a.mask[:, None], a.ids, -1).astype(np.int32)
    sent = (comm.exchange([each] * comm.size) for each in (widened(a.x), own_ids, widened(a.weights)))
    experts = experts_of(a, s, "")
    counts, sums = np.zeros(len(experts), np.int32), []
    for x, ids, weights in zip(*sent, strict=True):
        x, ids, weights = x.reshape(-1, s.hidden), ids.reshape(-1, s.top_k), weights.reshape(-1, s.top_k)
        sums.append(np.zeros_like(x))
        for local, expert in enumerate(experts):
            tokens, slots = np.nonzero(ids == comm.rank * len(experts) + local)
            counts[local] += len(tokens)
            if len(tokens):
                results = expert(x[tokens])
                results = through_mx(results, ON_THE_WAY_BACK[s.combine_mode]) if s.combine_mode else results
                sums[-1][tokens] += weights[tokens, slots, None] * results
    y = sum(comm.exchange(sums)).reshape(a.x.shape)
    y += sum(expert(widened(a.x)) for expert in experts_of(a, s, "shared_"))
    return np.where(own_ids[:, :1] < 0, np.nan, y), counts


def tokens_and_sizes(a):
    s, ranks, is_new = Arguments(json.loads(a.settings)), communicator(a.group).size, CHIP == "910D"
    require(s.experts % ranks == 0, "The experts must divide by the ranks.")
    within("The number of experts", s.experts, 1, 2048 if is_new else min(1024, 128 * ranks))
    within("topK", s.top_k, 1, 32 if is_new else 16)
    within("The batch size", a.x.shape[0], 1, s.room)
    within("hidden", s.hidden, 1024, 8192)
    within("The intermediate size", s.inner, *((256, 4096) if is_new else (512, 3072)))
    steps = (64 if FP4_CODE in s.weight_types else 32, 128) if is_new else (512, 512)
    require(s.hidden % steps[0] == s.inner % steps[1] == 0, f"The sizes must be multiples of {steps}.")
    typed("x", a.x, "bfloat16")
    typed("topkIds", a.ids, "int32")
    typed("topkWeights", a.weights, "bfloat16", "float32")
    typed("xActiveMask", a.mask, *(() if is_new else ("int8",)))
    shaped("x", a.x, [a.x.shape[0], s.hidden])
    shaped("xActiveMask", a.mask, a.x.shape[:1])
    for name in ("ids", "weights"):
        shaped(name, a[name], [a.x.shape[0], s.top_k])
    activations = ("swiglu", "swiglustep", "swigluoai", "situglu") if is_new else ("swiglu",)
    require(s.activation in activations, f"The activation must be in {activations}.")
    require(s.combine_mode in ((0, 3, 4) if is_new else (0,)), "This combineQuantMode is not supported.")
    require(is_new or not a.shared_l1, "Shared experts are not supported.")
    modes = [(4, codes) for codes in MX_CODES] if is_new else [(0, "None"), (2, "int8")]
    require((s.quant_mode, s.codes) in modes, f"The quant mode and its dtype must be in {modes}.")


def weights_of_the_mode(a):
    s = Arguments(json.loads(a.settings))
    local, has_fp4 = s.experts // communicator(a.group).size, s.weight_types == [FP4_CODE] * 2
    require(has_fp4 or s.codes != str(FP4_CODE), "fp4 tokens need both weight types to be fp4.")
    require(
        set(s.is_nz) == {s.quant_mode == 2 or has_fp4},
        "Only int and fp4 weights are, and must be, NZ.",
    )
    for name in ("l1", "l2", "shared_l1", "shared_l2"):
        weights, scales, biases = (a.get(name + part) or [] for part in ("", "_sf", "_bias"))
        k, n = (s.hidden, 2 * s.inner) if name.endswith("1") else (s.inner, s.hidden)
        stacked = weights[0].shape[:-2] if weights and s.quant_mode == 4 else []
        count = stacked[0] if stacked else len(weights)
        within(f"The experts of {name}", count, *((0, 4) if "shared" in name else (local, local)))
        is_int4 = bool(s.quant_mode == 2 and weights and weights[0].dtype == np.int32)
        require(len(scales) == len(weights) * bool(s.quant_mode), "Each quantised weight needs a scale.")
        require(len(biases) == len(weights) * is_int4, "Only int4 weights have, and must have, a bias.")
        dtype, shape, scale_dtypes, scale_shape = {
            0: ("bfloat16", [k, n], (), []),
            2: ("int32" if is_int4 else "int8", [k, n // 8 if is_int4 else n], PACKED_SCALE, [n]),
            4: (
                "uint8" if has_fp4 else s.codes,
                [n, k >> has_fp4],
                ("uint8", "float8_e8m0"),
                [n, -(-k // 64), 2],
            ),
        }[s.quant_mode]
        for tensors, dtypes, wanted in (
            (weights, [dtype], shape),
            (scales, scale_dtypes, scale_shape),
            (biases, ["float32"], [n]),
        ):
            for tensor in tensors:
                typed(name, tensor, *dtypes)
                shaped(name, tensor, [*stacked, *wanted])
        if all(s.is_nz):
            weights[:] = [cast_tensors[weight.data] for weight in weights]
        if has_fp4 and weights:
            meets_fp8 = s.codes != str(FP4_CODE) or name.endswith("2")
            require(weights[0].packed == meets_fp8, "Only an fp4 weight that meets fp8 is cast as fp4.")


def window(a):
    s, ranks = Arguments(json.loads(a.settings)), communicator(a.group).size
    local, pairs, is_quantised = s.experts // ranks, s.room * s.top_k, bool(s.quant_mode)
    most, there, back = s.room * ranks * min(s.top_k, local), s.hidden + 512, 2 * s.hidden
    there = there if is_quantised else back
    needed = 10 * MB + 4 * ranks * 128 * -(-(s.experts + 1) // 128)
    if CHIP == "910C":
        needed += pairs * (there + back + 4 * is_quantised) + max(512 * ranks, MB // 2)
    elif CHIP == "910B":
        needed += max(most * there + pairs * back, pairs * there + most * back)
        needed += ranks * (576 + 64 * local) + 4 * most * is_quantised
    if CHIP != "910D" and needed > int(os.environ.get("HCCL_BUFFSIZE", 200)) * MB:
        raise CannError(BAD_SHAPE_OR_VALUE, f"HCCL_BUFFSIZE is too SMALL, {needed} bytes are needed.")


define(
    "MegaMoe",
    """x ids weights l1:tensors l2:tensors shared_l1:tensors shared_l2:tensors l1_sf:tensors l2_sf:tensors
    shared_l1_sf:tensors shared_l2_sf:tensors l1_bias:tensors l2_bias:tensors mask group:str settings:str
    y:out counts:out""",
    mega_moe,
    checks(
        {"910B": (2, 128), "910C": (2, 128), "910D": (2, 1024)}, tokens_and_sizes, weights_of_the_mode, window
    ),
)
