"""How a case's ranks form expert-parallel (EP) and tensor-parallel (TP) groups."""

from typing import NamedTuple

from mc2_harness.cases.columns import ColumnError, Columns

_Groups = tuple[tuple[int, ...], ...]


class Layout(NamedTuple):
    """With no groups, the whole world is the one EP group. A group's members are in ascending order."""

    size: int
    ep: _Groups = ()
    tp: _Groups = ()

    @classmethod
    def of(cls, row: Columns) -> "Layout":
        size, ep, tp = row.world_size or 1, row.ep_size, row.tp_size
        if not ep or not tp:
            return cls(size)
        if ep * tp != size:
            raise ColumnError("ep_size", f"ep_size {ep} times tp_size {tp} must be the world size, {size}")
        strided = tuple(tuple(range(first, size, tp)) for first in range(tp))
        consecutive = tuple(tuple(range(first, first + tp)) for first in range(0, size, tp))
        return cls(
            size,
            _partition("ep_ranks_list", row.ep_ranks_list or strided, ep, size),
            _partition("tp_ranks_list", row.tp_ranks_list or consecutive, tp, size),
        )

    def ep_group(self, rank: int) -> tuple[int, ...]:
        return next((group for group in self.ep if rank in group), tuple(range(self.size)))


def _partition(column: str, groups: _Groups, members: int, size: int) -> _Groups:
    ranks = sorted(rank for group in groups for rank in group)
    if ranks != list(range(size)) or any(len(group) != members for group in groups):
        raise ColumnError(column, f"expected lists of {members} ranks that hold each of 0 to {size - 1} once")
    return tuple(sorted(tuple(sorted(group)) for group in groups))
