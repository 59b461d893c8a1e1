"""What dispatch and combine share: tokens, experts, masks, and the arguments that describe them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

import mc2_harness as mc2
from mc2_harness.cases.columns import Integer
from mc2_harness.devices.communicators import Group
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.space import Point
from mc2_harness.tensors.specs import TensorSpec
from op_class.common import require
from op_class.moe.limits import A2, CHIPS, LIMITS, needed_bytes
from op_class.moe.traffic import Experts, Mask, Sender, Traffic
from op_class.parts.expert_routing import Ids, RoutedTokens

# A workbook may also name ccu. No document gives its order of rows, so generated cases leave it out.
ALGORITHMS = ("default", "fullmesh_v1", "fullmesh_v2", "fullmesh", "hierarchy")
SHARED = ("none", "one_rank", "half_of_ranks")
SHARED_TEXT = (
    "Where the shared experts are. one_rank: rank 0 holds one shared expert. half_of_ranks: "
    "the first half of the ranks hold one or two shared experts."
)
_MASKED, _UNEQUAL = ("masked_tokens", "masked_pairs"), ("unequal", "roomy")
SPECIAL_KINDS = ("zero", "copy", "const")
_IDS_OF_A_SPECIAL_KIND = 2
_ACTIVE_SHARE = 0.7
_Count = Annotated[Integer, Field(ge=0)] | None


class Distribute(RoutedTokens):
    """Each rank holds BS tokens, and each token chooses K experts."""

    own_communicator = True
    has_exclusive_options = True
    least_budget_mb: ClassVar[float] = 0.5
    cpu_selftest_sizes: ClassVar = {"bs": 12, "h": 128, "local_experts": 3}
    most_pair_cases: ClassVar[int] = 12
    traffic_options: ClassVar = ("routing", "batches", "expert_token_nums_type")
    chips: ClassVar = CHIPS
    limits: ClassVar[Sequence[Limit]] = LIMITS

    bs: int = mc2.size(1, 512, doc="The number of tokens on a rank.")
    # These two ranges are those of generated cases. The limits say what each chip takes.
    h: int = mc2.size(1024, 10240, multiple=32, doc="The hidden size.")
    local_experts: int = mc2.size(
        1, 32, doc="The number of routed experts on each rank that has routed experts."
    )
    k: int = mc2.size(1, 16, doc="The number of experts that each token chooses.")
    dtype: str = mc2.choice("bf16", "fp16", doc="The dtype of the tokens.")
    comm_alg: str = mc2.choice(
        *ALGORITHMS,
        "ccu",
        doc="The communication algorithm. With default, the tool does not choose an algorithm.",
    )
    batches: str = mc2.choice(
        "equal",
        *_MASKED,
        *_UNEQUAL,
        doc="masked_tokens: x_active_mask is [BS]. masked_pairs: x_active_mask is [BS,K]. unequal: "
        "one rank has bs tokens, and the others have fewer. roomy: like unequal, and global_bs "
        "is larger than needed.",
    )
    shared: str = mc2.choice(*SHARED, doc=SHARED_TEXT)
    special: str = mc2.choice(
        "none",
        *SPECIAL_KINDS,
        "all",
        doc="Adds special experts: zero, copy or constant. Each kind gets two ids, after the ids of "
        "the routed experts.",
    )
    moe_expert_num: _Count = Field(
        None, description="The total number of routed experts. It replaces local_experts."
    )
    shared_expert_num: _Count = Field(None, description="Overrides the number that the column shared sets.")
    shared_expert_rank_num: _Count = Field(
        None, description="Overrides the number that the column shared sets."
    )

    @property
    def experts(self) -> Experts:
        half = self.ranks // 2
        usual = {"one_rank": (1, 1), "half_of_ranks": (2 - half % 2, half)}.get(self.shared, (1, 0))
        shared_ranks = usual[1] if self.shared_expert_rank_num is None else self.shared_expert_rank_num
        shared = usual[0] if self.shared_expert_num is None else self.shared_expert_num
        routed = self.local_experts * max(self.ranks - shared_ranks, 0)
        routed = routed if self.moe_expert_num is None else self.moe_expert_num
        return Experts(self.ranks, routed, shared if shared_ranks else 0, shared_ranks)

    @property
    def special_experts(self) -> dict[str, int]:
        return {kind: _IDS_OF_A_SPECIAL_KIND * (self.special in (kind, "all")) for kind in SPECIAL_KINDS}

    @property
    def has_shared_experts(self) -> bool:
        return self.shared != "none" or self.experts.shared_ranks > 0

    @property
    def is_hierarchy(self) -> bool:
        return self.comm_alg == "hierarchy"

    @property
    def sends_int32(self) -> bool:
        return False

    @property
    def is_masked(self) -> bool:
        return self.batches in _MASKED or self.routing == "masked_rank"

    @property
    def has_equal_batches(self) -> bool:
        return self.batches not in _UNEQUAL

    @property
    def most_tokens(self) -> int:
        """The batch that the buffers are sized for."""
        return self.bs + (self.bs // 2 + 1) * (self.batches == "roomy")

    def capacity(self, rank: int) -> int:
        return self.experts.capacity(rank, self.most_tokens, self.k)

    def sender(self, rank: int) -> Sender:
        return _senders(self)[rank]

    def tokens(self, rank: int) -> int:
        return self.bs if self.has_equal_batches else _batches(self.bs, self.ranks, self.seed or 0)[rank]

    def choices(self, rank: int) -> tuple[Ids, Mask | None]:
        """A rank's ids and mask. They are safe on a card even if the case is illegal."""
        experts, tokens = self.experts, [self.tokens(each) for each in range(self.ranks)]
        routing = self.route(
            tokens, self.k, experts.routed, experts.hosts, sum(self.special_experts.values())
        )
        ids = routing.ids_of(rank)
        return ids, _mask(self, rank, ids.shape) & (rank != routing.masked_rank) if self.is_masked else None

    def traffic(self, rank: int) -> Traffic:
        return _traffic(self, rank)

    def random(self, *topic: int) -> np.random.Generator:
        """Another stream in each round."""
        return np.random.default_rng([self.seed or 0, self.routing_round, 1, *topic])

    def check(self) -> None:
        ranks, routed, shared, shared_ranks = experts = self.experts
        for name in ("bs", "h", "k"):
            require(getattr(self, name) > 0, name, "found 0, expected at least 1")
        column = "shared" if self.shared_expert_rank_num is None else "shared_expert_rank_num"
        require(
            shared_ranks < ranks, column, f"shared experts cannot have {shared_ranks} of the {ranks} ranks"
        )
        require(
            not shared_ranks or (shared > 0 and shared_ranks % shared == 0),
            column,
            f"{shared_ranks} ranks do not divide among {shared} shared experts",
        )
        require(
            shared_ranks > 0 or self.shared_expert_num in (None, 1),
            "shared_expert_num",
            "it needs shared experts on ranks of their own",
        )
        require(
            routed > 0 and routed % experts.hosts == 0,
            "local_experts" if self.moe_expert_num is None else "moe_expert_num",
            f"{routed} experts do not divide among {experts.hosts} ranks",
        )
        is_all_idle = self.routing == "idle_rank" and experts.hosts == 1
        require(not is_all_idle, "routing", "idle_rank needs two ranks that hold routed experts")
        require(self.has_equal_batches or not self.is_masked, "batches", "unequal batches take no mask")

    def warnings(self) -> Iterator[str]:
        if not 1 <= self.k <= self.sizes["k"].high:
            yield f"K={self.k} is outside 1 to {self.sizes['k'].high}"
        if self.h > self.sizes["h"].high:
            yield f"H={self.h} is above {self.sizes['h'].high}"

    @classmethod
    def fitted(cls, point: Point, budget_bytes: float) -> Point:
        """Enough experts to choose from on 2 ranks, and no more tokens than the budget allows."""
        k, has_one_host = point["k"], point["shared"] in SHARED[1:] or point["routing"] == "idle_rank"
        local_experts = max(point["local_experts"], k + 1 if has_one_host else k // 2 + 1)
        # Under other routings, one rank may get most of the rows.
        rows = k + 3 if point["routing"] in ("uniform", "masked_rank") else k * point["ranks"] // 2 + 3
        most = max(int(budget_bytes / (4 * point["h"] * rows)), 1)
        return {**point, "local_experts": local_experts, "bs": (point["bs"] - 1) % most + 1}

    def buffer_bytes(self, chip: str) -> int:
        return needed_bytes(
            chip, self.comm_alg, self.experts, (self.most_tokens, self.h, self.k), self.sends_int32
        )

    def busiest_rank(self) -> tuple[int, int]:
        received = np.sum([self.sender(rank).counts for rank in range(self.ranks)], axis=0)
        return 2 * self.bs * self.h, max(
            int(received.max()), self.bs * (self.k + self.experts.shared)
        ) * self.h

    def routing_inputs(self, rank: int) -> Iterator[TensorSpec]:
        ids, mask = self.choices(rank)
        yield mc2.given("expert_ids", ids)
        if mask is not None:
            yield mc2.given("x_active_mask", mask, "int8")

    def arrived(self, leaving: Value, ops: SmallOps) -> Value:
        """Sends the rows to their experts' ranks, and gives the defined rows there."""
        traffic = self.traffic(ops.group.rank)
        return ops.take(ops.all_to_all_v(leaving, traffic.sent, traffic.received), traffic.by_expert)

    def group_arguments(self, group: Group) -> tuple[str, int, int, int]:
        return group.hcom, group.size, group.rank, self.experts.routed

    def keywords(self, x: Inputs[Tensor], **more: Any) -> dict[str, Any]:
        """Those that dispatch and combine must agree on. Each is left out at its default."""
        experts, mask = self.experts, x.get("x_active_mask")
        settings = {
            "shared_expert_rank_num": experts.shared_ranks,
            "global_bs": self.most_tokens * self.ranks * (not self.has_equal_batches),
            "comm_alg": self.comm_alg.removeprefix("default"),
            **{f"{kind}_expert_num": count for kind, count in self.special_experts.items()},
            **more,
        }
        given: dict[str, Any] = {name: value for name, value in settings.items() if value}
        if experts.shared_ranks and experts.shared != 1:
            given["shared_expert_num"] = experts.shared
        return given if mask is None else given | {"x_active_mask": mask.view(torch.bool)}

    def dispatch_takes_weights(self, chip: str | None) -> bool:
        return self.is_hierarchy or chip in A2


def plain_examples(**options: object) -> Iterator[mc2.Example]:
    """Cases that need no keyword argument."""
    small = {"bs": 8, "h": 1024, "local_experts": 4, "k": 4, **options}
    yield mc2.Example("plain", small)
    yield mc2.Example("plain_one_token", small | {"bs": 1, "k": 2})
    yield mc2.Example("plain_top8", small | {"bs": 17, "local_experts": 8, "k": 8})
    for routing in ("skewed", "hot_expert", "empty_experts", "idle_rank", "full_buffer"):
        yield mc2.Example(f"plain_{routing}", small | {"routing": routing})
    yield mc2.Example("plain_one_expert_each", small | {"bs": 33, "local_experts": 1, "k": 1})
    yield mc2.Example("plain_h7168", small | {"bs": 3, "h": 7168})


def model_examples(*variants: tuple[str, Mapping[str, object]]) -> Iterator[mc2.Example]:
    """A decode step as vllm-ascend calls it: on one server, and on the 32 ranks of its tutorials."""
    for model, h, experts, tokens in (
        ("dsv3", 7168, 256, 56),
        ("qwen235b", 4096, 128, 32),
        ("kimi_k2", 7168, 384, 192),
    ):
        for ranks in (8, 32):
            point = {"ranks": ranks, "bs": tokens, "h": h, "local_experts": experts // ranks, "k": 8}
            for suffix, options in variants:
                yield mc2.Example(
                    f"{model}_decode_ep{ranks}{suffix}", {**point, "routing": "skewed", **options}
                )


def illegal_examples() -> Iterator[mc2.Example]:
    """Shapes and attributes only. CANN does not look at ids and masks, so wrong ones can corrupt a card."""
    small = {"bs": 4, "h": 1024, "local_experts": 17, "k": 2}
    yield mc2.Example("k_17", small | {"k": 17})
    yield mc2.Example("bs_513", small | {"bs": 513})
    yield mc2.Example("h_10272", small | {"h": 10272})
    yield mc2.Example("too_many_experts", small | {"local_experts": 1025})
    yield mc2.Example("experts_do_not_divide", small | {"ranks": 2}, {"moe_expert_num": 5})
    yield mc2.Example(
        "only_shared_ranks", small | {"ranks": 2}, {"shared_expert_rank_num": 2, "moe_expert_num": 4}
    )


@lru_cache(maxsize=2)
def _batches(bs: int, ranks: int, seed: int) -> list[int]:
    """Unequal ones. They are the same in every round, as a graph's shapes are."""
    random = np.random.default_rng([seed, 2])
    tokens: list[int] = random.integers(1, max(bs, 2), ranks).clip(max=bs).tolist()
    tokens[random.integers(ranks)] = bs
    return tokens


def _mask(case: Distribute, rank: int, shape: tuple[int, ...]) -> Mask:
    """The first token of each rank stays active, so that there is something to judge."""
    random, tokens = case.random(0, rank), shape[0]
    if case.batches == "masked_pairs":
        mask = (random.random(shape) < _ACTIVE_SHARE) & (random.random((tokens, 1)) < _ACTIVE_SHARE)
        mask[:1, :1] = True
        return mask
    return np.arange(tokens) <= (
        random.integers(max(tokens, 1)) if case.batches == "masked_tokens" else tokens
    )


@lru_cache(maxsize=6)
def _senders(case: Distribute) -> list[Sender]:
    return [Sender(case.experts, rank, *case.choices(rank)) for rank in range(case.ranks)]


@lru_cache(maxsize=12)
def _traffic(case: Distribute, rank: int) -> Traffic:
    return Traffic(_senders(case), rank)
