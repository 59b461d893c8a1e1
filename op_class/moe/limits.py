"""What CANN documents for dispatch and combine on each chip, and the HCCL_BUFFSIZE that they need."""

from collections.abc import Callable
from typing import Any

from mc2_harness.op_interface.limits import Limit
from op_class.moe.traffic import Experts
from op_class.parts.modes import rounded_up

A2, A3, A5 = ("910B",), ("910C",), ("910D",)
_MB = 2**20

CHIPS = {
    "910B": (*range(2, 9), 16, 32, 64, 128, 192, 256, 384),
    "910C": range(2, 769),
    "910D": range(2, 1025),
}


def _under(algorithm: str, rule: str, holds: Callable[[Any], object], chips: tuple[str, ...]) -> Limit:
    return Limit(f"with {algorithm}, {rule}", lambda op: op.comm_alg != algorithm or holds(op), chips)


LIMITS = (
    Limit("the operator is not documented", chips=("950PR",)),
    Limit("there are at most 1024 routed experts", lambda op: op.experts.routed <= 1024),
    Limit("there are at most 4 shared experts", lambda op: op.experts.shared <= 4),
    Limit("comm_alg is fullmesh or hierarchy", lambda op: "_v" not in op.comm_alg, A2),
    Limit("H is a multiple of 32", lambda op: op.h % 32 == 0, A2),
    Limit(
        "BS is at most 256, except with hierarchy", lambda op: op.is_hierarchy or op.most_tokens <= 256, A2
    ),
    Limit("there is no shared expert", lambda op: not op.has_shared_experts, A2),
    Limit("there is no constant expert", lambda op: not op.special_experts["const"], A2),
    Limit(
        "with hierarchy, there are 16, 32 or 64 ranks",
        lambda op: not op.is_hierarchy or op.ranks in (16, 32, 64),
        A2,
        counts_ranks=True,
    ),
    _under("hierarchy", "there is no mask", lambda op: not op.is_masked, A2),
    Limit("comm_alg is not fullmesh", lambda op: op.comm_alg != "fullmesh", A3 + A5),
    Limit("H is 1024 to 8192", lambda op: 1024 <= op.h <= 8192, A3 + A5),
    Limit("BS is at most 512", lambda op: op.most_tokens <= 512),
    Limit(
        "the experts per rank times the number of ranks is at most 2048",
        lambda op: op.experts.per_host * op.ranks <= 2048,
        A3 + A5,
    ),
    _under("fullmesh_v2", "K is at most 12", lambda op: op.k <= 12, A3 + A5),
    _under("fullmesh_v2", "BS is at most 256", lambda op: op.most_tokens <= 256, A3),
    _under("hierarchy", "there are at most 512 routed experts", lambda op: op.experts.routed <= 512, A2 + A3),
    _under(
        "hierarchy",
        "there is no shared or special expert",
        lambda op: not op.has_shared_experts and op.special == "none",
        A2 + A3,
    ),
    Limit(
        "with hierarchy, the ranks are a multiple of 16 up to 256",
        lambda op: not op.is_hierarchy or op.ranks in range(16, 257, 16),
        A3,
        counts_ranks=True,
    ),
    _under("hierarchy", "a rank has at most 24 experts", lambda op: op.experts.per_host <= 24, A3),
    _under(
        "hierarchy",
        "BS is at most 256, and equal on all ranks",
        lambda op: op.bs <= 256 and op.has_equal_batches,
        A3,
    ),
    _under("hierarchy", "H is a multiple of 32 up to 7168", lambda op: op.h % 32 == 0 and op.h <= 7168, A3),
    _under("hierarchy", "the mask has one axis", lambda op: op.batches != "masked_pairs", A3),
    Limit("comm_alg is not ccu", lambda op: op.comm_alg != "ccu", A2 + A3),
    _under("ccu", "the mask has one axis", lambda op: op.batches != "masked_pairs", A5),
    Limit("comm_alg is not hierarchy", lambda op: not op.is_hierarchy, A5),
)


def needed_bytes(
    chip: str, comm_alg: str, experts: Experts, sizes: tuple[int, int, int], is_int32: bool
) -> int:
    """`sizes` are the largest BS, H and K."""
    ranks, (tokens, h, k), is_hierarchy = experts.ranks, sizes, comm_alg == "hierarchy"
    if chip in A2 and is_hierarchy:
        return (experts.routed + -(-ranks // 4)) * rounded_up(
            tokens * (2 * h + 16 * rounded_up(k, 8)), 512
        ) + 8 * _MB
    if chip in A2:
        return 2 * (tokens * ranks * min(experts.per_host, k) * (4 * h + 32 if is_int32 else 2 * h) + 2 * _MB)
    if chip in A3 and is_hierarchy:
        return experts.routed * tokens * (2 * h + 32 * (3 * (k + 7) // 8) + 64) + 404 * _MB
    row = rounded_up(2 * h, 32) + 64
    sent_row = 512 * -(-row // 480) if comm_alg == "fullmesh_v2" else rounded_up(row, 512)
    # CANN counts one shared expert unless it is told otherwise.
    returning = (k + max(experts.shared, 1)) * tokens * rounded_up(2 * h, 512)
    return 2 * (experts.per_host * tokens * ranks * sent_row + returning) + 1024 * ranks * (chip in A5)
