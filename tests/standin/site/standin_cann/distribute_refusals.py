"""What CANN refuses in MoE dispatch and combine. Wrong dtypes give 161002, and all else 561002."""

import os

from standin_cann.hccl import communicator
from standin_cann.process import CHIP, CannError
from standin_cann.refusals import E8M0, FP8, HALF, HIF8, MB, typed

TILING_FAILED = 561002
FP4 = ("float4_e2m1", "float4_e1m2")
ALGORITHMS = {
    "910B": ("", "fullmesh", "hierarchy"),
    "910C": ("", "fullmesh_v1", "fullmesh_v2", "hierarchy"),
    "910D": ("", "fullmesh_v1", "fullmesh_v2", "ccu"),
}
OUTPUTS = {1: ("int8", HIF8), 2: ("int8", *FP8), 3: FP8, 4: (*FP8, *FP4)}


def demand(condition, message):
    if not condition:
        raise CannError(TILING_FAILED, message)


def within(name, value, least, most, step=1):
    steps = f" in steps of {step}" * (step > 1)
    holds = least <= value <= most and value % step == 0
    demand(holds, f"{name} is invalid. Should be between [{least}, {most}]{steps}, but got {value}.")


def shaped(name, tensor, *shapes):
    if tensor:
        demand(tensor.shape in shapes, f"The shape of {name} must be in {shapes}, but it is {tensor.shape}.")


def _up(size, step):
    return -(-size // step) * step


def _domain(a, hidden):
    """Returns the rows of expand_x."""
    demand(CHIP in ALGORITHMS, f"This operator does not support the SoC {CHIP}.")
    comm, (tokens, top_k), batch = communicator(a.group), a.ids.shape, a.global_bs // a.ranks
    demand(
        (a.ranks, a.rank) == (comm.size, comm.rank), "epWorldSize and epRankId must be those of the group."
    )
    demand(a.tp_ranks <= 1 and not a.shard_type and not a.elastic, "A reserved argument is given.")
    typed("expertIds", a.ids, "int32")
    typed("xActiveMask", a.mask, "bool")
    typed("expertScales", a.weights, "float32")
    shaped("xActiveMask", a.mask, [tokens], [tokens, top_k])
    shaped("expertScales", a.weights, [tokens, top_k])
    within("sharedExpertRankNum", a.shared_ranks, 0, a.ranks - 1)
    within("moeExpertNum", a.experts, 1, 512 if a.comm_alg == "hierarchy" else 1024, a.ranks - a.shared_ranks)
    within(
        "K", top_k, 1, min(12 if a.comm_alg == "fullmesh_v2" else 16, a.experts + a.zero + a.copies + a.const)
    )
    within("globalBs", a.global_bs, max(tokens, 1) * a.ranks, 512 * a.ranks, a.ranks)
    demand(not a.mask or batch == tokens, "With unequal batches, all tokens must be active.")
    local = a.experts // (a.ranks - a.shared_ranks)
    if a.comm_alg == "hierarchy":
        demand(
            not (a.shared_ranks or a.shared_x or a.zero or a.copies or a.const),
            "hierarchy has only routed experts.",
        )
    (_on_910b if CHIP == "910B" else _on_later_chips)(a, hidden, batch, local)
    if a.rank < a.shared_ranks:
        return batch * -(-a.ranks // (a.shared_ranks // a.shared))
    return a.global_bs * min(local, top_k)


def _on_910b(a, hidden, batch, local):
    top_k = a.ids.shape[1]
    within("H", hidden, 32, 10240, 32)
    demand(not (a.shared_ranks or a.shared_x or a.const), "There are no shared or constant experts.")
    if a.comm_alg == "hierarchy":
        demand(a.ranks in (16, 32, 64), f"hierarchy needs 2, 4 or 8 servers, but epWorldSize is {a.ranks}.")
        demand(not a.mask, "hierarchy takes no xActiveMask.")
        _buffer((a.experts + a.ranks // 4) * _up(batch * (2 * hidden + 16 * _up(top_k, 8)), 512) + 8 * MB)
        return
    demand(2 <= a.ranks <= 8 or a.ranks in (16, 32, 64, 128, 192, 256, 384), "epWorldSize is invalid.")
    within("BS", batch, 1, 256)
    row = 4 * hidden + 32 if a.x and a.x.dtype.name == "int32" else 2 * hidden
    _buffer(2 * (a.global_bs * min(local, top_k) * row + 2 * MB))


def _on_later_chips(a, hidden, batch, local):
    tokens, top_k = a.ids.shape
    within("epWorldSize", a.ranks, 2, 768 if CHIP == "910C" else 1024)
    within("sharedExpertNum", a.shared, 0, 4)
    if a.comm_alg == "hierarchy":
        within("epWorldSize", a.ranks, 16, 256, 16)
        within("H", hidden, 1024, 7168, 32)
        within("BS", batch, tokens, min(tokens, 256))
        within("localMoeExpertNum", local, 1, 24)
        shaped("xActiveMask", a.mask, [tokens])
        _buffer(a.experts * batch * (2 * hidden + 32 * (3 * (top_k + 7) // 8) + 64) + 404 * MB)
        return
    within("H", hidden, 1024, 8192)
    within("localMoeExpertNum * epWorldSize", local * a.ranks, 1, 2048)
    row = _up(2 * hidden, 32) + 64
    if a.comm_alg == "fullmesh_v2":
        within("BS", batch, 1, 256 if CHIP == "910C" else 512)
        row = _up(row, 480) // 480 * 512
    half = local * a.global_bs * _up(row, 512) + (top_k + a.shared) * batch * _up(2 * hidden, 512)
    _buffer(2 * half + 1024 * a.ranks * (CHIP == "910D"))


def _buffer(needed):
    size = int(os.environ.get("HCCL_BUFFSIZE", 200))
    message = f"HCCL_BUFFSIZE_EP is too SMALL, NEEDED_HCCL_BUFFSIZE = {_up(needed, MB) // MB}MB."
    demand(needed <= size * MB, message)


def dispatch(a):
    (tokens, hidden), is_hierarchy = a.x.shape, a.comm_alg == "hierarchy"
    demand((a.comm_alg or "") in ALGORITHMS.get(CHIP, ("",)), f"commAlg {a.comm_alg!r} is invalid.")
    shaped("expertIds", a.ids, [tokens, a.ids.shape[1]])
    shaped("expandX", a.expand_x, [_domain(a, hidden), hidden])
    demand(a.weights or not (is_hierarchy or CHIP == "910B"), "expertScales must not be null.")
    demand(not a.weights or is_hierarchy or CHIP != "910C", "expertScales must be null.")
    demand(not (a.scales and is_hierarchy), "hierarchy takes no scales.")
    demand(a.quant_mode in (range(5) if CHIP == "910D" else (0, 2)), f"quantMode {a.quant_mode} is invalid.")
    if not a.quant_mode:
        typed("x", a.x, *HALF, *{"910B": ("int32",), "910D": (*FP8, HIF8, *FP4)}.get(CHIP, ()))
        typed("expandX", a.expand_x, a.x.dtype.name)
        typed("scales", a.scales, "float32", E8M0)
        demand(
            bool(a.scales) == (a.x.dtype.name not in HALF), "Only a quantised x has scales, and needs them."
        )
        demand(a.x.dtype.name != "int32" or hidden <= 5120, "H must be at most 5120 with an int32 x.")
        return
    typed("x", a.x, *HALF)
    typed("expandX", a.expand_x, *(OUTPUTS[a.quant_mode] if CHIP == "910D" else ("int8",)))
    typed("scales", a.scales, *(() if a.quant_mode == 4 else ("float32",)))
    by_expert = [a.experts + a.shared * bool(a.shared_ranks), hidden]
    static = [[1]] if a.expand_x.dtype.name == HIF8 else [[1], [hidden], by_expert]
    shaped("scales", a.scales, *(static if a.quant_mode == 1 else [by_expert]))
    demand(a.scales or a.quant_mode != 1, "Static quantisation needs scales.")


def combine(a):
    tokens, hidden, dtype = a.ids.shape[0], a.expand_x.shape[1], a.expand_x.dtype.name
    algorithms = [each for each in ALGORITHMS.get(CHIP, ("",)) if "_v" not in each]
    demand((a.comm_alg or "") in algorithms, f"commAlg {a.comm_alg!r} is invalid.")
    typed("expandX", a.expand_x, *HALF)
    shaped("expandX", a.expand_x, [_domain(a, hidden), hidden])
    demand(a.expand_scales or a.comm_alg != "hierarchy", "hierarchy needs expandScales.")
    modes = {"910B": (0, 2) if a.comm_alg == "hierarchy" else (0,), "910C": (0, 2), "910D": (0, 2, 3, 4)}
    demand(a.comm_quant_mode in modes[CHIP], f"commQuantMode {a.comm_quant_mode} is invalid.")
    demand(not (a.shared_x and a.shared_ranks), "sharedExpertX excludes ranks for shared experts.")
    demand(a.ori_x or not (a.copies or a.const), "These special experts need oriX.")
    demand(not a.const or (a.alpha_1 and a.alpha_2 and a.v), "Constant experts need their three tensors.")
    shaped("sharedExpertX", a.shared_x, [tokens, hidden], [1, tokens, hidden], [tokens, 1, hidden])
    shaped("oriX", a.ori_x, [tokens, hidden])
    for name in ("shared_x", "ori_x", "alpha_1", "alpha_2", "v"):
        typed(name, a[name], dtype)
    for name in ("alpha_1", "alpha_2", "v"):
        shaped(name, a[name], [a.const, hidden])


def combine_add_rms_norm(a):
    demand(CHIP != "910B", f"This operator does not support the SoC {CHIP}.")
    demand(not a.comm_quant_mode and not a.comm_alg, "commQuantMode and commAlg are reserved.")
    for name in ("expand_x", "residual", "gamma"):
        typed(name, a[name], "bfloat16")
    combine(a)
    shaped("residualX", a.residual, [a.ids.shape[0], 1, a.expand_x.shape[1]])
    shaped("gamma", a.gamma, a.expand_x.shape[1:])
