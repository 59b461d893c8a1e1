"""How a case's ranks form expert-parallel (EP) and tensor-parallel (TP) groups."""

from typing import NamedTuple

from mc2_harness.cases.columns import ColumnError, Columns

_Groups = tuple[tuple[int, ...], ...]


class Layout(NamedTuple):
    """With no groups, the whole world is the one EP group.

    With subgroups, each run of consecutive ranks is a world of its own, and `ep` and `tp` count within it.

    A group's members are in ascending order however they were listed, as torch.distributed numbers them.
    """

    size: int
    """The ranks of all subgroups together."""
    ep: _Groups = ()
    tp: _Groups = ()
    subgroups: int = 1
    owner: str = ""
    """The operator whose kernels have the default communicator to themselves."""
    buffer_mb: int = 0
    """The HCCL_BUFFSIZE that its workers get, unless the user has set one."""

    @classmethod
    def of(cls, row: Columns) -> "Layout":
        size, ep, tp = row.world_size or 1, row.ep_size, row.tp_size
        if not ep or not tp:
            if row.ep_ranks_list or row.tp_ranks_list:
                raise ColumnError("tp_size" if ep else "ep_size", "rank lists need both ep_size and tp_size")
            return cls(size * row.subgroups, subgroups=row.subgroups)
        if ep * tp != size:
            raise ColumnError("ep_size", f"ep_size {ep} times tp_size {tp} must be the world size, {size}")
        ep_groups = _partition("ep_ranks_list", row.ep_ranks_list, ep, size)
        tp_groups = _partition("tp_ranks_list", row.tp_ranks_list, tp, size)
        if not ep_groups and not tp_groups:
            tp_groups = tuple(tuple(range(first, first + tp)) for first in range(0, size, tp))
        ep_groups, tp_groups = ep_groups or _across(tp_groups), tp_groups or _across(ep_groups)
        return cls(size * row.subgroups, ep_groups, tp_groups, row.subgroups)

    def ep_group(self, rank: int) -> tuple[int, ...]:
        return next((group for group in self.ep if rank in group), tuple(range(self.size // self.subgroups)))

    @property
    def is_grid(self) -> bool:
        """Whether each TP group's members have one place in their EP groups, and so the same experts."""
        return all(len({self.ep_group(rank).index(rank) for rank in group}) == 1 for group in self.tp)


def _partition(column: str, groups: _Groups | None, members: int, size: int) -> _Groups:
    if not groups:
        return ()
    ranks = sorted(rank for group in groups for rank in group)
    if ranks != list(range(size)) or any(len(group) != members for group in groups):
        raise ColumnError(column, f"expected lists of {members} ranks that hold each of 0 to {size - 1} once")
    return tuple(sorted(tuple(sorted(group)) for group in groups))


def _across(groups: _Groups) -> _Groups:
    """The groups of those that have the same place in theirs."""
    return tuple(tuple(sorted(peers)) for peers in zip(*groups, strict=True))
