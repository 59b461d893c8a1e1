"""The ranks of one run, on one or more servers: the leader gives them tasks, and other processes follow."""

import contextlib
import gc
import json
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import TracebackType

from mc2_harness.errors import InputError
from mc2_harness.launch.blame import blame
from mc2_harness.launch.bounds import Bounds, LaunchError
from mc2_harness.launch.channel import Channel, Json, Message, readable
from mc2_harness.launch.outcome import Outcome
from mc2_harness.launch.processes import Child, die_with, handling, interrupt, socket_pair
from mc2_harness.launch.rank_context import RankContext
from mc2_harness.launch.rendezvous import Rendezvous, follower_network
from mc2_harness.launch.supervisor import Supervisor
from mc2_harness.launch.topology import Topology
from mc2_harness.launch.worker import Handler, Job, Network
from mc2_harness.launch.worker_pool import Link, WorkerPool
from mc2_harness.results.ascend_logs.codes import explain, meaning

_FAILED = 2
_INTERRUPTED = 130
_CLOSING_SECONDS = 5.0
_FIRST_PAUSE_SECONDS = 1.0
_CARD_NOT_FREE = "EJ0001"


class Cluster:
    """Workers inherit this process as it is on entering, so import what they need before that.

    Afterwards the leader forks no more, and is free to start threads.
    """

    def __init__(
        self,
        topology: Topology,
        start: Callable[[RankContext, Json], Handler],
        identity: Mapping[str, Json] | None = None,
        keeps_workers: Callable[[BaseException], bool] = lambda _: False,
        bounds: Bounds | None = None,
        show: Callable[[str], None] | None = None,
    ) -> None:
        """`show` is given what the workers print, as they print it."""
        self._show = show
        self.worker_infos: list[Json] = []
        self.late_start = ""
        """How long the newest workers waited for their cards, and why. Empty if they did not."""
        self._topology = topology
        self._job = Job(topology, bounds or Bounds.from_environment(), start, keeps_workers)
        self._rendezvous = Rendezvous(topology, identity or {}, self._job.bounds)
        self._links: list[Link] = []
        self._pool: WorkerPool
        self._setup = ""
        # What ranks wrote outside any task. It is reported with their next task.
        self._output_between_tasks: dict[int, str] = defaultdict(str)
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "Cluster":
        if self._topology.torchrun_pid:
            die_with(self._topology.torchrun_pid)
        # Collecting torch's million objects would copy their pages in every worker, and slow the exit.
        gc.freeze()
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            for number in (signal.SIGINT, signal.SIGTERM):
                self._cleanup.enter_context(handling(number, interrupt))
            if self._topology.is_leader:
                self._lead()
            on_failure.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._cleanup:
            if isinstance(error, KeyboardInterrupt):
                self._end_followers(_INTERRUPTED, "interrupted")
            elif error:
                self._end_followers(_FAILED, str(error) if isinstance(error, InputError) else repr(error))
            elif self._links:
                self.finish(0)

    def start_workers(self, size: int, setup: Json) -> None:
        """Makes sure that the first `size` ranks have workers that were started with `setup`."""
        available = self._topology.fixed_world_size
        if size < 1 or size > (available or size):
            raise LaunchError(
                f"cannot run {size} ranks{f': this launch has {available}' if available else ''}"
            )
        wanted = json.dumps(setup, sort_keys=True)
        if (self._pool.size, self._setup) == (size, wanted):
            return
        self.stop_workers()
        outcome = self._start_when_free(size, setup)
        if outcome.kind != "done":
            refusals = [report.exception_text for report in outcome.reports if report.is_input_error]
            again = " again" if self.worker_infos else ""
            raise LaunchError(refusals[0] if refusals else f"workers cannot start{again}: {_cause(outcome)}")
        self._setup, self.worker_infos = wanted, outcome.results
        for report in outcome.reports:
            self._output_between_tasks[report.rank] += report.output

    def _start_when_free(self, size: int, setup: Json) -> Outcome:
        """A card and its ports may stay taken for some seconds after their process has ended."""
        self.late_start, pause, began = "", _FIRST_PAUSE_SECONDS, time.monotonic()
        while (outcome := self._pool.start(size, setup)).kind != "done":
            self._pool.halt()
            left = began + self._job.bounds.release - time.monotonic()
            if left <= 0 or not _may_be_taken(outcome, is_restart=bool(self.worker_infos)):
                return outcome
            time.sleep(min(pause, left))
            pause *= 2
            self.late_start = f"the workers waited {time.monotonic() - began:.0f} s: {_cause(outcome)}"
        if self.late_start:
            self._output_between_tasks[0] += f"[{self.late_start}]\n"
        return outcome

    def run(self, size: int, setup: Json, tasks: Sequence[Json], timeout: float) -> Iterator[Outcome]:
        """Runs each task on the first `size` ranks, when its outcome is asked for."""
        for index, task in enumerate(tasks):
            if dead := self._pool.idle_deaths():
                for report in dead:
                    note = f"[between tasks, {blame([report], None).message}]"
                    self._output_between_tasks[report.rank] += f"{report.output}{report.stack}{note}\n"
                self._pool.halt()
            self.start_workers(size, setup)
            outcome = self._pool.run(task, tasks[index + 1] if index + 1 < len(tasks) else None, timeout)
            for report in outcome.reports:
                report.output = self._output_between_tasks.pop(report.rank, "") + report.output
            yield outcome

    def stop_workers(self) -> None:
        """Ends the workers after their exit callbacks have run."""
        self._pool.halt(gracefully=True)

    def finish(self, exit_status: int) -> None:
        """Lets the followers go. Under torchrun a follower's failure kills the leader, so call this last."""
        with contextlib.suppress(LaunchError):  # a server lost now changes no result
            self.stop_workers()
        self._end_followers(exit_status, None)

    def follow(self) -> int:
        """Serves the leader and returns its exit status. If it fails, one process per server raises."""
        try:
            end = self._serve_leader()
            if end["status"] == _INTERRUPTED:
                raise KeyboardInterrupt
            if end["message"]:
                raise LaunchError(end["message"])
            return int(end["status"])
        except (LaunchError, KeyboardInterrupt) as error:
            if self._topology.is_server_head:
                raise
            return _FAILED if isinstance(error, LaunchError) else _INTERRUPTED

    def _serve_leader(self) -> Message:
        with contextlib.closing(self._rendezvous.join()) as leader:
            try:
                end: Message | None = self._rendezvous.await_answer(leader)
                if end and end["kind"] == "welcome":
                    end = Supervisor(self._job, follower_network(leader, end), leader).serve()
            except KeyboardInterrupt:
                leader.send("interrupted")
                raise
            if not end:
                raise LaunchError("lost the connection to server 0")
            if end["message"] and self._topology.server_index == 0:
                # Exiting now would make torchrun kill the leader before it has said why.
                readable([leader], _CLOSING_SECONDS)
            return end

    def _lead(self) -> None:
        store, store_port = self._rendezvous.start_store()
        self._cleanup.callback(store.kill_and_wait)
        network = self._rendezvous.gather(self._links, store_port)
        self._fork_supervisor(network)
        self._pool = WorkerPool(self._links, self._job.bounds, self._show)

    def _fork_supervisor(self, network: Network) -> None:
        ours, theirs = socket_pair()
        ours.settimeout(self._job.bounds.silence)

        def supervise() -> None:
            Supervisor(self._job, network, Channel(theirs)).serve()

        self._cleanup.callback(Child(supervise, keep=[theirs]).kill_and_wait)
        self._cleanup.callback(_await_closing, Channel(ours.dup()))
        self._links.append(Link(Channel(ours), 0, 0))

    def _end_followers(self, status: int, message: str | None) -> None:
        while self._links:
            link = self._links.pop()
            link.channel.send("end", status=status, message=message)
            if message and self._topology.torchrun_pid:
                link.channel.socket.detach()  # closes when this process exits, which followers wait for
            else:
                link.channel.close()


def _await_closing(supervisor: Channel) -> None:
    """Gives a supervisor the time to end its workers."""
    with contextlib.closing(supervisor):
        while supervisor.is_open and readable([supervisor], _CLOSING_SECONDS):
            supervisor.receive()


def _may_be_taken(outcome: Outcome, is_restart: bool) -> bool:
    """Workers that have started before show that the install is sound, so then any such error may pass."""
    errors = explain("\n".join(f"{report.exception_text}\n{report.output}" for report in outcome.reports))
    return any(each.code == _CARD_NOT_FREE or (is_restart and each.cause == "environment") for each in errors)


def _cause(outcome: Outcome) -> str:
    """A rank that dies leaves its reason, if any, in its output."""
    dead = [report for report in outcome.reports if report.state == "died" and report.output.strip()]
    if dead:
        return f"{outcome.message} ({dead[0].output.strip().splitlines()[-1]})"
    raised = (report.exception_text for report in outcome.reports if report.rank in outcome.culprits)
    return outcome.message + meaning("\n".join(raised))
