"""Which rank sends how many tokens to which expert, and the orders in which their rows then lie."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Index, Value

Counts = NDArray[np.int64]
"""Tokens by [rank that holds them, rank of their expert, local expert], within one EP group."""

ROUTINGS = ("random", "even", "skewed", "empty_experts", "empty_ranks")
# numpy deals from fewer tokens than this.
_LARGEST_URN = 10**9


def routed(
    routing: str, tokens: Sequence[int], experts: int, hosts: Sequence[int], random: np.random.Generator
) -> Counts:
    """Rank r routes tokens[r] tokens to the experts of the ranks in `hosts`."""
    if routing == "empty_ranks":
        hosts = _half(hosts, random)
    targets = [host * experts + local for host in hosts for local in range(experts)]
    if routing == "empty_experts":
        targets = _half(targets, random)
    shares = 1 / (random.permutation(len(targets)) + 1) ** (2 if routing == "skewed" else 0)
    counts = np.zeros((len(tokens), len(tokens) * experts), np.int64)
    for rank, held in enumerate(tokens):
        if routing == "even":
            counts[rank, targets] = np.roll(evenly(held, len(targets)), sum(tokens[:rank]))
        else:
            counts[rank, targets] = random.multinomial(held, shares / shares.sum())
    return counts.reshape(len(tokens), len(tokens), experts)


def dealt_again(counts: Counts, turn: int, random: np.random.Generator) -> Counts:
    """Each rank's experts trade their loads, and the tokens come from other ranks.

    Every rank still sends and receives as many rows, so shapes and limits are as before.
    """
    room = np.roll(counts.sum(0), turn, axis=1).flatten()
    if room.sum() >= _LARGEST_URN:
        return np.roll(counts, turn, axis=2)
    return _deal(room, counts.sum((1, 2)).tolist(), random).reshape(counts.shape)


def _deal(room: Counts, tokens: Sequence[int], random: np.random.Generator) -> Counts:
    """Rank r takes tokens[r] of the places that the experts have."""
    counts = np.zeros((len(tokens), len(room)), np.int64)
    for rank, held in enumerate(tokens):
        counts[rank] = random.multivariate_hypergeometric(room, held)
        room = room - counts[rank]
    return counts


def can_balance(tokens: int, ranks: int, experts: int) -> bool:
    return tokens % experts == 0 and tokens // experts >= ranks and tokens * ranks < _LARGEST_URN


def balanced(tokens: int, ranks: int, experts: int, random: np.random.Generator) -> Counts:
    """Every rank sends `tokens`; every expert receives tokens / experts, at least one from each rank."""
    room = np.full(ranks * experts, tokens // experts - ranks)
    counts = 1 + _deal(room, [tokens - ranks * experts] * ranks, random)
    return counts.reshape(ranks, ranks, experts)


def equal_shares(
    total: int, ranks: int, experts: int, holders: Sequence[int], random: np.random.Generator
) -> Counts:
    """Each rank hosts a positive multiple of `ranks` of the tokens, an equal share from each holder."""
    spare = max(total // ranks - ranks, 0)
    multiples = np.diff([0, *np.sort(random.integers(spare + 1, size=ranks - 1)), spare]) + 1
    counts = np.zeros((ranks, ranks, experts), np.int64)
    for host, multiple in enumerate(multiples):
        counts[holders, host] = random.multinomial(
            evenly(multiple * ranks, len(holders)), [1 / experts] * experts
        )
    return counts


def evenly(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def _half(items: Sequence[int], random: np.random.Generator) -> list[int]:
    return sorted(random.permutation(items)[: -(-len(items) // 2)].tolist())


class Route:
    """One rank's part of the counts. Its lists are indexed by peer, and then by the expert's local number."""

    def __init__(self, counts: Counts, place: int) -> None:
        self._hosted = counts[:, place]
        self.held: list[int] = counts[place].flatten().tolist()
        """The tokens that this rank routes to each expert."""
        self.hosted: list[int] = self._hosted.flatten().tolist()
        """The tokens that each peer routes to this rank's experts."""
        self.held_by_peer: list[int] = counts[place].sum(1).tolist()
        self.hosted_by_peer: list[int] = self._hosted.sum(1).tolist()

    def to_experts(self, rows: Value, ops: SmallOps) -> Value:
        """The rows that this rank's experts get, by expert and then by source."""
        return ops.take(ops.ep.all_to_all_v(rows, self.held_by_peer, self.hosted_by_peer), self.by_expert)

    def from_experts(self, rows: Value, ops: SmallOps) -> Value:
        """The way back."""
        return ops.ep.all_to_all_v(ops.take(rows, self.by_peer), self.hosted_by_peer, self.held_by_peer)

    @cached_property
    def expert_ends(self) -> Index:
        return Index(self._hosted.sum(0).cumsum())

    @cached_property
    def by_expert(self) -> Index:
        """Takes the hosted rows from the order (peer, expert) to the order (expert, peer)."""
        peers, experts = self._hosted.shape
        return Index(np.tile(np.arange(experts), peers).repeat(self.hosted).argsort(kind="stable"))

    @cached_property
    def by_peer(self) -> Index:
        """And back."""
        return Index(self.by_expert.host.numpy().argsort())
