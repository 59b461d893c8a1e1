"""Owns some local ranks: forks and ends their workers, and relays between them and the leader.

A supervisor forks, so it starts no threads and computes no tensors.
"""

import os
import signal
import time
from collections.abc import Collection

from mc2_harness.launch.channel import Channel, Message, encode, readable
from mc2_harness.launch.processes import Child, handling, socket_pair
from mc2_harness.launch.rank_context import PhaseSlot
from mc2_harness.launch.worker import DUMP_AND_DIE, Job, Network, WorkerProcess, capture_output
from mc2_harness.launch.worker_output import OutputFile, ShownOutput

_DUMP_SECONDS = 0.5
_LIMIT_SECONDS = 0.2


class _WorkerHandle:
    def __init__(self, job: Job, network: Network, rank: int, start: Message, leader: Channel) -> None:
        def show(label: str, lines: list[str]) -> None:
            leader.send("output", rank=rank, label=label, lines=lines)

        self.rank = rank
        self.unanswered_probes = 0
        self._phase, self._stacks = PhaseSlot(), OutputFile()
        self.output = ShownOutput(show) if start["shows_output"] else OutputFile()
        (orders, their_orders), (probes, their_probes) = socket_pair(), socket_pair()
        orders.settimeout(job.bounds.silence / 2)
        self.orders, self.probes = Channel(orders), Channel(probes)

        def work() -> None:
            capture_output(self.output.file.fileno(), self._stacks.file.fileno())
            WorkerProcess(job, rank, Channel(their_orders), Channel(their_probes), self._phase).serve(
                network, start
            )

        self.child = Child(work, keep=[their_orders, their_probes])

    def evidence(self) -> Message:
        """What can be known without the worker's help."""
        return {
            "rank": self.rank,
            "pid": self.child.pid,
            "phase": self._phase.read(),
            "output": self.output.take_tail(),
            "stack": self._stacks.take_tail(),
        }

    def close(self) -> None:
        for resource in (self.orders, self.probes, self.output.file, self._stacks.file):
            resource.close()


class Supervisor:
    def __init__(self, job: Job, network: Network, leader: Channel) -> None:
        self._job = job
        self._network = network
        self._leader = leader
        self._workers: list[_WorkerHandle] = []
        wakeup, self._wakeup_writer = socket_pair()
        self._wakeup = Channel(wakeup)
        self._wakeup_writer.setblocking(False)

    def serve(self) -> Message | None:
        """Follows the leader's orders. Returns its last message, or None if the connection was lost."""
        # A closed socket does not show that a worker died: the worker's own children may hold it open.
        with handling(signal.SIGCHLD, lambda *_: None):
            previous = signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
            try:
                return self._relay()
            finally:
                self._kill_workers()
                signal.set_wakeup_fd(previous)
                self._wakeup.close()
                self._wakeup_writer.close()

    def _relay(self) -> Message | None:
        while self._leader.is_open:
            owners = {c: w for w in self._workers for c in (w.orders, w.probes) if c.is_open}
            ready = readable([*owners, self._wakeup, self._leader], _LIMIT_SECONDS)
            for worker in self._workers:
                worker.output.limit()
            for channel in ready:
                if channel in owners:
                    self._forward(owners[channel], channel)
            if self._wakeup in ready:
                self._report_deaths()
            for order in self._leader.receive() if self._leader in ready else ():
                if order["kind"] == "end":
                    return order
                self._handle_order(order)
        return None

    def _forward(self, worker: _WorkerHandle, channel: Channel) -> None:
        for message in channel.receive():
            if message["kind"] == "report":
                message = worker.evidence() | message
            elif message["kind"] == "answer":
                worker.unanswered_probes -= 1
            message["rank"] = worker.rank
            self._leader.send(**message)

    def _report_deaths(self) -> None:
        self._wakeup.socket.recv(4096)
        for worker in [worker for worker in self._workers if worker.child.has_ended()]:
            self._workers.remove(worker)
            self._leader.send("report", state="died", exit_code=worker.child.exit_code, **worker.evidence())
            worker.close()

    def _handle_order(self, order: Message) -> None:
        match order["kind"]:
            case "start":
                self._start_workers(order)
            case "task" | "meet":
                self._tell_workers(order)
            case "probe":
                for worker in self._workers:
                    if worker.rank in order["ranks"]:
                        worker.unanswered_probes += 1
                        worker.probes.send("probe", serial=order["serial"])
            case "stop":
                self._tell_workers(order)
                self._await_end(self._workers, self._job.bounds.stop)
                self._halt()
            case "halt":
                self._halt()

    def _start_workers(self, order: Message) -> None:
        for rank in self._job.topology.owned_ranks(order["size"]):
            try:
                self._workers.append(_WorkerHandle(self._job, self._network, rank, order, self._leader))
            except OSError as error:
                cause = {"exception_type": type(error).__name__, "exception_text": str(error)}
                self._leader.send("report", rank=rank, state="raised", phase="fork", **cause)

    def _tell_workers(self, order: Message) -> None:
        line = encode(**order)
        for worker in self._workers:
            worker.orders.send_encoded(line)

    def _halt(self) -> None:
        silent = [w for w in self._workers if w.unanswered_probes and not w.child.has_ended()]
        for worker in silent:
            os.kill(worker.child.pid, DUMP_AND_DIE)
        self._await_end(silent, _DUMP_SECONDS)
        evidence = [worker.evidence() for worker in self._workers]
        self._kill_workers()
        self._leader.send("halted", evidence=evidence)

    def _kill_workers(self) -> None:
        for worker in self._workers:
            worker.child.kill()
        # The next workers need the cards and ports that these hold.
        self._await_end(self._workers, self._job.bounds.stop)
        while self._workers:
            self._workers.pop().close()

    def _await_end(self, workers: Collection[_WorkerHandle], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not all([worker.child.has_ended() for worker in workers]):  # noqa: C419 (reaps every one)
            if not readable([self._wakeup], deadline - time.monotonic()):
                return
            self._wakeup.socket.recv(4096)
