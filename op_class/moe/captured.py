"""Dispatch and combine under the routing that a model's call had."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

import mc2_harness as mc2
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Value
from mc2_harness.op_interface.seen_calls import NoRow
from mc2_harness.tensors.specs import TensorSpec
from op_class.moe.base import SPECIAL_KINDS, Distribute
from op_class.moe.combine import AfterDispatch, signs_of
from op_class.moe.traffic import Mask
from op_class.parts.expert_routing import Ids

ROUTING = ("expert_ids", "x_active_mask", "global_bs", *(f"{kind}_expert_num" for kind in SPECIAL_KINDS))
_ByRank = Sequence[Mapping[str, Any]]


def rerouted(operator: Distribute, by_rank: _ByRank, *bases: type) -> Distribute:
    """The first round has the captured ids. In the others, each token takes the next experts."""
    all_ids = [np.array(each["expert_ids"], np.int32).reshape(-1, operator.k) for each in by_rank]
    masks = [
        None if each.get("x_active_mask") is None else np.array(each["x_active_mask"], bool)
        for each in by_rank
    ]
    special = {kind: by_rank[0].get(f"{kind}_expert_num") or 0 for kind in SPECIAL_KINDS}
    limit = operator.experts.routed + sum(special.values())
    for ids, mask in zip(all_ids, masks, strict=True):
        _refuse_unsafe(ids, mask, limit)
    most = max(by_rank[0].get("global_bs", 0) // len(by_rank), *map(len, all_ids))

    class Captured(*bases, type(operator)):  # type: ignore[misc]
        @property
        def has_equal_batches(self) -> bool:
            return not by_rank[0].get("global_bs") and all(len(ids) == most for ids in all_ids)

        @property
        def most_tokens(self) -> int:
            return int(most)

        @property
        def special_experts(self) -> dict[str, int]:
            return special

        def tokens(self, rank: int) -> int:
            return len(all_ids[rank])

        def choices(self, rank: int) -> tuple[Ids, Mask | None]:
            ids, routed = all_ids[rank], self.experts.routed
            moved = np.where((ids >= 0) & (ids < routed), (ids + self.routing_round) % routed, ids)
            return moved, masks[rank]

    captured: Distribute = Captured.model_construct(**dict(operator) | {"bs": max(map(len, all_ids))})
    return captured


def _refuse_unsafe(ids: Ids, mask: Mask | None, limit: int) -> None:
    active = (
        np.ones(ids.shape, bool) if mask is None else np.broadcast_to(mask.reshape(len(ids), -1), ids.shape)
    )
    # Each masked pair gets an id of its own.
    distinct = np.sort(np.where(active, ids, limit + np.arange(ids.shape[1])))
    for is_unsafe, problem in (
        (((ids < 0) | (ids >= limit))[active], f"expert_ids has an id outside 0 to {limit - 1}"),
        (np.diff(distinct) == 0, "expert_ids gives a token one id twice"),
        (mask is not None and mask.ndim == 1 and mask[1:] > mask[:-1], "x_active_mask has a hole"),
    ):
        if np.any(is_unsafe):
            raise NoRow(f"{problem}, which can corrupt a card's memory")


def with_captured_results(operator: AfterDispatch, by_rank: _ByRank) -> Distribute:
    """The case's own dispatch gives the opaque tensors. The captured rows take the place of its rows."""
    if operator.is_hierarchy:
        raise NoRow("with hierarchy, the token of each row of expand_x is not known")

    class WithResults:
        def inputs(self: Any, rank: int) -> Iterator[TensorSpec]:
            yield mc2.data("expand_x", (self.capacity(rank), self.h), self.dtype)
            yield from (spec for spec in type(operator).inputs(self, rank) if spec.name != "x")

        def weights_of(self, rank: int) -> NDArray[np.float64]:
            return np.array(by_rank[rank]["expert_scales"], np.float64)

        def results_and_signs(self, x: Inputs[Value], ops: SmallOps) -> tuple[Value, NDArray[np.int8]]:
            return x.expand_x, np.ones_like(signs_of(np.arange(1)))

        def prepare(self, *_: object) -> None:
            return None

        def fused(self: Any, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
            tokens = x.expand_x[: len(x.expert_ids)]  # any will do
            return type(operator).fused(self, Inputs(x.by_name | {"x": tokens}), kernels, group)

        def through_experts(self, x: Inputs[Tensor], rows: Tensor) -> Tensor:
            return x.expand_x

    return rerouted(operator, by_rank, WithResults)
