"""What the code on a rank knows about the launch, and what it can report to it."""

import contextlib
import mmap
from collections.abc import Callable, Iterator

from torch.distributed import ProcessGroup, Store, get_process_group_ranks

from mc2_harness.launch.channel import Json
from mc2_harness.launch.outcome import TESTED_GROUP
from mc2_harness.torch_compat import collectives_begun


class PhaseSlot:
    """A worker's phase, in memory that its supervisor can still read after a crash."""

    _SIZE = 256

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, self._SIZE)

    def write(self, name: str) -> None:
        self._memory[:] = name.encode()[: self._SIZE].ljust(self._SIZE, b"\0")

    def read(self) -> str:
        return self._memory[:].rstrip(b"\0").decode(errors="replace")


class RankContext:
    def __init__(
        self,
        rank: int,
        world_size: int,
        local_rank: int,
        store: Store,
        phase: PhaseSlot,
        notify: Callable[[str], None],
        label_output: Callable[[str], None],
    ) -> None:
        self.rank = rank
        self.world_size = world_size
        self.local_rank = local_rank
        self.store = store
        self.upcoming: Json | None = None
        self.worker_info: Json | None = None
        self.exit_callbacks = contextlib.ExitStack()
        self._phase = phase
        self._notify = notify
        self._label_output = label_output
        self._calls = 0
        self._group_names: dict[ProcessGroup, str] = {}
        self._counted_from: dict[ProcessGroup, int] = {}

    def phase(self, name: str) -> None:
        """Names what the rank is doing, for the report of a failure."""
        self._phase.write(name)
        self._label_output(name)

    def begin_call(self) -> None:
        """Counts the task's calls of the code under test, to label what each one prints."""
        self._calls += 1
        self._label_output(f"call {self._calls}")

    @contextlib.contextmanager
    def pause_clock(self) -> Iterator[None]:
        """The task's timeout does not count the time that any rank spends in here."""
        self._notify("paused")
        try:
            yield
        finally:
            self._notify("resumed")

    def watch(self, group: ProcessGroup, is_tested: bool = False) -> None:
        """Compares this group's collectives between its ranks, if its backend counts them.

        Groups of the same ranks are told apart by the order in which they are watched. `is_tested` marks a
        group that the code under test uses.
        """
        if group in self._group_names:
            return
        ranks = str(get_process_group_ranks(group))
        earlier = sum(name.startswith(ranks) for name in self._group_names.values())
        self._group_names[group] = f"{ranks} #{earlier}{TESTED_GROUP * is_tested}"
        if (count := collectives_begun(group)) is not None:
            self._counted_from[group] = count

    def announce(self, worker_info: Json) -> None:
        """Gives the leader this rank's entry in `Cluster.worker_infos`."""
        self.worker_info = worker_info

    def on_exit(self, callback: Callable[[], object]) -> None:
        """Runs when the worker stops normally. The last one given runs first."""
        self.exit_callbacks.callback(callback)

    def begin_task(self, upcoming: Json | None) -> None:
        self.upcoming, self._calls = upcoming, 0
        self.phase("")
        self._counted_from = {group: collectives_begun(group) or 0 for group in self._counted_from}

    def meet_in(self, group_names: list[str]) -> None:
        for group, name in self._group_names.items():
            if name in group_names:
                group.barrier().wait()

    def collectives(self) -> dict[str, int]:
        """How many collectives this rank has begun in this task, by watched group."""
        return {
            self._group_names[group]: (collectives_begun(group) or 0) - first
            for group, first in list(self._counted_from.items())
        }
