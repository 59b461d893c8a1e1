"""Which rows of a sharded table each rank asks for, and the way that they and their gradients take."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mc2_harness.golden.values import Index

Ids = NDArray[np.int64]

ID_PATTERNS = ("uniform", "repeated", "hot", "edges", "one_owner")
# Sums of this many of the probe's gradients stay exact in bf16.
_HITS_OF_A_HOT_ROW = 512
_LARGEST_ID = 2**31 - 1


def draw_ids(pattern: str, tokens: Sequence[int], entries: int, random: np.random.Generator) -> list[Ids]:
    """Rank r asks for tokens[r] rows, of a table with `entries` rows on each rank."""
    ranks, total = len(tokens), sum(tokens)
    rows = max(ranks * entries, 1)
    ids = random.integers(rows, size=total)
    if pattern == "repeated":
        ids = random.choice(ids[: total // 4 + 1], total)
    elif pattern == "hot":
        hot = ids[: total // _HITS_OF_A_HOT_ROW + 1]
        ids = np.where(random.random(total) < 0.75, random.choice(hot, total), ids)
    elif pattern == "edges":
        firsts = np.arange(ranks) * entries
        ids = np.resize(random.permutation([*firsts, *(firsts - 1) % rows]), total)
    elif pattern == "one_owner":
        ids = ids // ranks + random.integers(ranks) * entries
    elif pattern == "beyond":
        ids[::3] = np.resize([rows, min(rows + entries, _LARGEST_ID), _LARGEST_ID], len(ids[::3]))
    return np.split(ids, np.cumsum(tokens)[:-1])


def shifted(ids: Ids, step: int, rows: int) -> Ids:
    """Ids that a workbook lists, for a later round. Those beyond the table stay there."""
    return np.where(ids < rows, (ids + step) % max(rows, 1), ids)


class Lookup:
    """One rank's part in a fetch. Ids beyond the table stay at home."""

    def __init__(self, ids: Sequence[Ids], entries: int, rank: int) -> None:
        self.ids = ids[rank]
        ranks = len(ids)
        owners = [np.where(own < ranks * entries, own // max(entries, 1), ranks) for own in ids]
        asked_here = [own[owner == rank] - rank * entries for own, owner in zip(ids, owners, strict=True)]
        self._owners, self._local = owners[rank], np.concatenate(asked_here)
        self.asked: list[int] = np.bincount(self._owners, minlength=ranks)[:ranks].tolist()
        """How many rows this rank asks of each."""
        self.served = [len(each) for each in asked_here]
        """How many each asks of this one."""

    @cached_property
    def served_rows(self) -> Index:
        return Index(self._local)

    @cached_property
    def by_owner(self) -> Index:
        """The tokens in the order in which they travel."""
        return Index(self._owners.argsort(kind="stable")[: sum(self.asked)])

    @cached_property
    def by_token(self) -> Index:
        """Where each token's row is among those that arrive; for an id beyond the table, just after them."""
        return Index(self._owners.argsort(kind="stable").argsort().clip(max=sum(self.asked)))

    @cached_property
    def distinct_rows(self) -> Index:
        return Index(np.unique(self._local))

    @cached_property
    def segments(self) -> Index:
        """Which of the distinct rows each served row is."""
        return Index(np.unique(self._local, return_inverse=True)[1])
