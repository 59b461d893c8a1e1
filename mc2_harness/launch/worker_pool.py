"""The leader's hold on all ranks: it gives one order at a time, and sees how it ends."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from mc2_harness.launch.blame import (
    blame,
    gave_up_waiting,
    raised_by_itself,
    uneven_groups,
    waits_for_returned_rank,
)
from mc2_harness.launch.bounds import Bounds, LaunchError
from mc2_harness.launch.channel import Channel, Json, Message, encode, readable
from mc2_harness.launch.outcome import Outcome, RankReport
from mc2_harness.launch.processes import interrupt

_GRACE_SECONDS = 0.3  # after the first failure, for the others to fail or get stuck
_CATCH_UP_SECONDS = 3.0  # for slower ranks to reach the same exception
_PROBE_SECONDS = 1.0  # for a rank to say where it is
_QUIET_SECONDS = 1.0  # between looks at ranks that outlast the others
_MEET_SECONDS = 2.0  # for a barrier among idle ranks
_IDLE_CPU_SHARE = 0.02


@dataclass(frozen=True)
class Link:
    """The connection to one supervisor."""

    channel: Channel
    server_index: int
    first_rank: int

    def __str__(self) -> str:
        if self.server_index:
            return f"server {self.server_index}"
        return f"the supervisor of rank {self.first_rank}"


class WorkerPool:
    def __init__(self, links: list[Link], bounds: Bounds) -> None:
        self.size = 0  # of the workers that are up
        self._links = {link.channel: link for link in links}
        self._bounds = bounds
        self._serial = 0
        self._halting: set[Channel] = set()
        self._forget()

    def start(self, size: int, setup: Json) -> Outcome:
        self.size = size
        self._serial += 1
        return self._carry_out(self._bounds.start, "start", size=size, setup=setup, generation=self._serial)

    def run(self, task: Json, upcoming: Json, timeout: float) -> Outcome:
        return self._carry_out(timeout, "task", task=task, upcoming=upcoming)

    def idle_deaths(self) -> list[RankReport]:
        """The workers that have died since their last task."""
        while self._pump(0):
            pass
        return [report for report in self._reports if report.state == "died"]

    def halt(self, gracefully: bool = False) -> None:
        self._halting = set(self._send("stop" if gracefully and not self._unfinished() else "halt"))
        patience = self._bounds.silence + self._bounds.stop * (2 if gracefully else 1)
        if not self._pump_until(lambda: not self._halting, patience):
            raise LaunchError(f"{self._links[self._halting.pop()]} has not answered for {patience:g} s")
        self.size = 0
        self._forget()

    def _forget(self) -> None:
        self._reports = [RankReport(rank) for rank in range(self.size)]
        self._results: list[Json] = [None] * self.size
        self._pauses = 0
        self._unanswered: set[int] = set()
        self._cpu_marks: dict[int, tuple[float, float]] = {}
        self._computing: set[int] = set()

    def _carry_out(self, timeout: float, kind: str, **fields: Json) -> Outcome:
        self._forget()
        reports, results, began = self._reports, self._results, time.monotonic()
        self._send(kind, **fields)
        expired = self._await_ranks(timeout)
        if self._unfinished():
            self._let_settle(expired)
        elif kind == "task" and all(report.state == "returned" for report in reports):
            self._excuse_point_to_point()
        verdict = blame(reports, expired)
        seconds = time.monotonic() - began
        if verdict.kind != "done" and not self._failed_in_step():
            self.halt()
            verdict = blame(reports, expired)  # now with the phases of silent ranks
        return Outcome(verdict.kind, results, verdict.culprits, verdict.message, seconds, reports)

    def _await_ranks(self, timeout: float) -> str | None:
        """Waits until all return or one fails. Returns the bound that ran out, if one did."""
        bounds = {False: timeout, True: self._bounds.compile}
        spent = {False: 0.0, True: 0.0}
        while self._unfinished() and not self._in_state("raised", "died"):
            paused, before = self._pauses > 0, time.monotonic()
            left = bounds[paused] - spent[paused]
            if not self._pump(min(left, _QUIET_SECONDS)):
                if left <= _QUIET_SECONDS:
                    return f"{bounds[paused]:g} s{' of compilation' if paused else ''}"
                if self._are_stranded():
                    break
            spent[paused] += time.monotonic() - before
        return None

    def _excuse_point_to_point(self) -> None:
        """gloo counts sends and receives too, which need not be even. A barrier tells if harm was done."""
        reports = self._reports
        if groups := list(uneven_groups(reports)):
            self._forget()
            self._send("meet", groups=groups)
            self._pump_until(lambda: not self._unfinished(), _MEET_SECONDS)
            if all(report.state == "returned" for report in self._reports):
                for report in reports:
                    report.collectives = {}

    def _are_stranded(self) -> bool:
        if not self._in_state("returned"):
            return False
        self._probe()
        return not self._computing and waits_for_returned_rank(self._reports)

    def _let_settle(self, expired: str | None) -> None:
        """Finds out where the unfinished ranks are, once they have got as far as they will."""
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        self._probe()
        while not expired and not self._pump_until(lambda: not self._unfinished(), _GRACE_SECONDS):
            self._probe()
            if time.monotonic() > deadline or not self._more_may_raise():
                break

    def _more_may_raise(self) -> bool:
        if self._in_state("died"):
            return False
        if any(map(raised_by_itself, self._reports)):
            return bool(self._computing)
        # Ranks that began to wait later give up later.
        return any(map(gave_up_waiting, self._reports)) and len(self._unfinished()) > 1

    def _probe(self) -> None:
        self._serial += 1
        self._unanswered = self._unfinished()
        self._computing = set(self._unanswered)
        self._send("probe", serial=self._serial, ranks=sorted(self._unanswered))
        self._pump_until(lambda: not self._unanswered & self._unfinished(), _PROBE_SECONDS)
        self._computing &= self._unfinished()
        for rank in self._unanswered & self._unfinished():
            self._reports[rank].state = "silent"
            self._reports[rank].collectives = {}

    def _failed_in_step(self) -> bool:
        """Whether all ranks raised alike, in a way that leaves their communicators fit for more."""
        alike = len({(report.exception_type, report.phase) for report in self._reports}) == 1
        harmless = all(report.state == "raised" and report.keeps_worker for report in self._reports)
        return alike and harmless and not uneven_groups(self._reports)

    def _in_state(self, *states: str) -> bool:
        return any(report.state in states for report in self._reports)

    def _unfinished(self) -> set[int]:
        return {report.rank for report in self._reports if report.is_unfinished}

    def _send(self, kind: str, **fields: Json) -> list[Channel]:
        line = encode(kind, **fields)
        channels = [channel for channel, link in self._links.items() if link.first_rank < self.size]
        for channel in channels:
            channel.send_encoded(line)
        return channels

    def _pump_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition() and (left := deadline - time.monotonic()) > 0:
            self._pump(left)
        return condition()

    def _pump(self, seconds: float) -> bool:
        """Takes in what has arrived or first arrives. False when nothing did."""
        ready = readable(self._links, seconds)
        for channel in ready:
            for message in channel.receive():
                self._take_in(channel, message)
            if not channel.is_open:
                raise LaunchError(f"lost the connection to {self._links[channel]}")
        return bool(ready)

    def _take_in(self, channel: Channel, message: Message) -> None:
        match message.pop("kind"):
            case "interrupted":
                interrupt()
            case "halted":
                self._halting.discard(channel)
                for remains in message["remains"]:
                    self._take_remains(remains)
            case "report" if self._halting:
                # Ending some workers makes others fail, which says nothing about the task.
                self._take_remains(message | {"stack": ""})
            case "report":
                report = self._reports[message["rank"]]
                self._results[report.rank] = message.pop("result", None)
                vars(report).update(message, output=report.output + message.get("output", ""))
            case "answer" if message["serial"] == self._serial and not self._halting:
                self._take_answer(message)
            case "paused":
                self._pauses += 1
            case "resumed":
                self._pauses -= 1

    def _take_remains(self, remains: Message) -> None:
        report = self._reports[remains["rank"]]
        report.pid = remains.get("pid", 0)
        report.output += remains.get("output", "")
        if report.state == "silent":
            report.phase, report.stack = remains["phase"], remains["stack"] or report.stack

    def _take_answer(self, answer: Message) -> None:
        report, now = self._reports[answer["rank"]], time.monotonic()
        self._unanswered.discard(report.rank)
        if not report.is_unfinished:
            return
        report.state = "running"
        report.phase, report.stack, report.collectives = (
            answer["phase"],
            answer["stack"],
            answer["collectives"],
        )
        if report.rank in self._cpu_marks:
            then, cpu_seconds = self._cpu_marks[report.rank]
            if answer["cpu_seconds"] - cpu_seconds < _IDLE_CPU_SHARE * (now - then):
                self._computing.discard(report.rank)
        self._cpu_marks[report.rank] = now, answer["cpu_seconds"]
