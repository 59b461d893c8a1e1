"""The leader's view of all workers: it gives one order at a time, and waits for the outcome."""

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
from mc2_harness.results.files import printable

_GRACE_SECONDS = 0.3  # after the first failure, for the others to fail or get stuck
_CATCH_UP_SECONDS = 3.0  # for slower ranks to reach the same exception
_PROBE_SECONDS = 1.0  # for a rank to say where it is
_QUIET_SECONDS = 1.0  # between probes of ranks that run longer than the others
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
    def __init__(self, links: list[Link], bounds: Bounds, show: Callable[[str], None] | None) -> None:
        self._show = show
        self.size = 0  # of the workers that are up
        self._links = {link.channel: link for link in links}
        self._bounds = bounds
        self._serial = 0
        self._halting: set[Channel] = set()
        self._reset()

    def start(self, size: int, setup: Json) -> Outcome:
        self.size = size
        self._serial += 1
        fields = {"size": size, "setup": setup, "generation": self._serial, "shows_output": bool(self._show)}
        return self._run_order(self._bounds.start, "start", **fields)

    def run(self, task: Json, upcoming: Json, timeout: float) -> Outcome:
        return self._run_order(timeout, "task", task=task, upcoming=upcoming)

    def idle_deaths(self) -> list[RankReport]:
        """The workers that have died since their last task."""
        while self._receive(0):
            pass
        return [report for report in self._reports if report.state == "died"]

    def halt(self, gracefully: bool = False) -> None:
        self._halting = set(self._send("stop" if gracefully and not self._unfinished() else "halt"))
        patience = self._bounds.silence + self._bounds.stop * (2 if gracefully else 1)
        if not self._receive_until(lambda: not self._halting, patience):
            raise LaunchError(f"{self._links[self._halting.pop()]} has not answered for {patience:g} s")
        self.size = 0
        self._reset()

    def _reset(self) -> None:
        self._reports = [RankReport(rank) for rank in range(self.size)]
        self._results: list[Json] = [None] * self.size
        self._pauses = 0
        self._unanswered: set[int] = set()
        self._cpu_marks: dict[int, tuple[float, float]] = {}
        self._computing: set[int] = set()

    def _run_order(self, timeout: float, kind: str, **fields: Json) -> Outcome:
        self._reset()
        reports, results, began = self._reports, self._results, time.monotonic()
        self._send(kind, **fields)
        expired = self._await_ranks(timeout)
        if self._unfinished():
            self._locate_unfinished(expired)
        elif kind == "task" and all(report.state == "returned" for report in reports):
            self._allow_point_to_point()
        verdict = blame(reports, expired)
        seconds = time.monotonic() - began
        if verdict.kind != "done" and not self._all_failed_alike():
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
            # A rank that prints without end must run out of time too.
            if left < -_QUIET_SECONDS or not self._receive(min(left, _QUIET_SECONDS)):
                if left <= _QUIET_SECONDS:
                    return f"{bounds[paused]:g} s{' of compilation' if paused else ''}"
                if self._waits_for_returned_rank():
                    break
            spent[paused] += time.monotonic() - before
        return None

    def _allow_point_to_point(self) -> None:
        """gloo counts sends and receives too, which need not be even. A barrier shows if it still works."""
        reports = self._reports
        if groups := list(uneven_groups(reports)):
            self._reset()
            self._send("meet", groups=groups)
            self._receive_until(lambda: not self._unfinished(), _MEET_SECONDS)
            if all(report.state == "returned" for report in self._reports):
                for report in reports:
                    report.collectives = {}

    def _waits_for_returned_rank(self) -> bool:
        if not self._in_state("returned"):
            return False
        self._probe()
        return not self._computing and waits_for_returned_rank(self._reports)

    def _locate_unfinished(self, expired: str | None) -> None:
        """Finds out where the unfinished ranks are, after they have stopped making progress."""
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        self._probe()
        while not expired and not self._receive_until(lambda: not self._unfinished(), _GRACE_SECONDS):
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
        self._receive_until(lambda: not self._unanswered & self._unfinished(), _PROBE_SECONDS)
        self._computing &= self._unfinished()
        for rank in self._unanswered & self._unfinished():
            self._reports[rank].state = "silent"
            self._reports[rank].collectives = {}

    def _all_failed_alike(self) -> bool:
        """Whether all ranks raised the same error, and their communicators can still be used."""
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

    def _receive_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition() and (left := deadline - time.monotonic()) > 0:
            self._receive(left)
        return condition()

    def _receive(self, seconds: float) -> bool:
        """Handles the messages that arrive first within `seconds`. False when there were none."""
        ready = readable(self._links, seconds)
        for channel in ready:
            for message in channel.receive():
                self._handle_message(channel, message)
            if not channel.is_open:
                raise LaunchError(f"lost the connection to {self._links[channel]}")
        return bool(ready)

    def _handle_message(self, channel: Channel, message: Message) -> None:
        match message.pop("kind"):
            case "interrupted":
                interrupt()
            case "halted":
                self._halting.discard(channel)
                for evidence in message["evidence"]:
                    self._add_evidence(evidence)
            case "report" if self._halting:
                # Ending some workers makes others fail, which says nothing about the task.
                self._add_evidence(message | {"stack": ""})
            case "report":
                report = self._reports[message["rank"]]
                self._results[report.rank] = message.pop("result", None)
                vars(report).update(message, output=report.output + message.get("output", ""))
            case "answer" if message["serial"] == self._serial and not self._halting:
                self._handle_answer(message)
            case "output" if self._show:
                label = ", ".join(filter(None, [f"rank {message['rank']}", message["label"]]))
                self._show(printable("\n".join(f"[{label}] {line}" for line in message["lines"])))
            case "paused":
                self._pauses += 1
            case "resumed":
                self._pauses -= 1

    def _add_evidence(self, evidence: Message) -> None:
        report = self._reports[evidence["rank"]]
        report.pid = evidence.get("pid", 0)
        report.output += evidence.get("output", "")
        if report.state == "silent":
            report.phase, report.stack = evidence["phase"], evidence["stack"] or report.stack

    def _handle_answer(self, answer: Message) -> None:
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
