"""Where the experts are, and the way that each pair takes to its expert and back."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mc2_harness.golden.values import Index

Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]


class Experts(NamedTuple):
    """Shared experts that have ranks of their own come first, both among the ranks and among the experts."""

    ranks: int
    routed: int
    shared: int
    shared_ranks: int

    @property
    def hosts(self) -> int:
        """How many ranks hold routed experts."""
        return max(self.ranks - self.shared_ranks, 1)

    @property
    def per_host(self) -> int:
        return max(self.routed // self.hosts, 1)

    @property
    def replicas(self) -> int:
        """How many ranks hold each shared expert."""
        return max(self.shared_ranks // max(self.shared, 1), 1)

    def on_rank(self, rank: int) -> range:
        if rank < self.shared_ranks:
            return range(rank // self.replicas, rank // self.replicas + 1)
        first = self.shared + (rank - self.shared_ranks) * self.per_host
        return range(first, first + self.per_host)

    def rank_of(self, experts: Numbers, source: int) -> Numbers:
        routed = self.shared_ranks + (experts - self.shared) // self.per_host
        return np.where(experts < self.shared, experts * self.replicas + source % self.replicas, routed)

    def capacity(self, rank: int, most_tokens: int, top_k: int) -> int:
        """The rows of this rank's expand_x."""
        if rank < self.shared_ranks:
            return most_tokens * -(-self.ranks // self.replicas)
        return most_tokens * self.ranks * min(self.per_host, top_k)


class Sender:
    """One rank's tokens. Each has a slot for each of its K ids, and then one for each shared expert."""

    def __init__(self, experts: Experts, rank: int, ids: NDArray[np.int32], mask: Mask | None) -> None:
        """The mask has an entry for each token, or for each pair."""
        self.ids, self.mask, tokens = ids, mask, len(ids)
        given = np.ones(ids.shape, bool) if mask is None else mask
        self.active_pairs = np.broadcast_to(given[:, None] if given.ndim == 1 else given, ids.shape)
        self.active_tokens = self.active_pairs.sum(1) > 0
        shared = np.tile(np.arange(experts.shared), (tokens, 1))
        self.slot_experts = np.hstack([ids + experts.shared, shared])
        self.is_sent = np.hstack(
            [self.active_pairs & (ids < experts.routed), self.active_tokens[:, None] & (shared >= 0)]
        )
        tokens_of, slots_of = self.is_sent.nonzero()
        targets = experts.rank_of(self.slot_experts[self.is_sent], rank)
        order = targets.argsort(kind="stable")
        # These three describe the rows that leave, in the order in which they leave.
        self.tokens, self.slots, self.targets = tokens_of[order], slots_of[order], targets[order]
        self.experts = self.slot_experts[self.tokens, self.slots]
        self.counts: list[int] = np.bincount(targets, minlength=experts.ranks).tolist()


class Traffic:
    """What one rank sends and receives."""

    def __init__(self, senders: Sequence[Sender], rank: int) -> None:
        self.own, self.sent = senders[rank], senders[rank].counts
        self.received = [sender.counts[rank] for sender in senders]
        sources = np.repeat(np.arange(len(senders)), self.received)
        tokens = np.concatenate([sender.tokens[sender.targets == rank] for sender in senders])
        experts = np.concatenate([sender.experts[sender.targets == rank] for sender in senders])
        self._order = experts.argsort(kind="stable")
        self.arrivals: Numbers = np.column_stack([sources, tokens, experts])[self._order]
        """For each defined row of expand_x: the source rank, the token and the expert."""

    @cached_property
    def leaving_tokens(self) -> Index:
        return Index(self.own.tokens)

    @cached_property
    def leaving_experts(self) -> Index:
        return Index(self.own.experts)

    @cached_property
    def by_expert(self) -> Index:
        """Takes the rows from the order in which they arrive to that of expand_x."""
        return Index(self._order)

    @cached_property
    def by_source(self) -> Index:
        """The inverse of `by_expert`."""
        return Index(self._order.argsort())
