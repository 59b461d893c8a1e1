"""What a sweep shows: progress, one line per case, and a summary."""

import time
from collections import Counter
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from mc2_harness.cli.terminal import drop_output, fail, warn
from mc2_harness.engine.config import RunConfig
from mc2_harness.results.files import printable
from mc2_harness.results.record import CaseRecord, Status
from mc2_harness.results.run_writer import RunWriter
from mc2_harness.results.wording import describe_flake
from mc2_harness.scenes.performance.text import describe_timing

_STYLES = {"PASS": "green", "SKIP": "yellow"}
_INDENT = " " * 6


class LastingConsole(Console):
    """The record matters more than its reader, so a sweep outlasts a closed pipe or a full log."""

    def on_broken_pipe(self) -> None:
        drop_output()

    def print(self, *objects: Any, **options: Any) -> None:
        try:
            super().print(*objects, **options)
        except OSError:
            drop_output()


class SweepConsole:
    """The engine's listener."""

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._started = 0.0
        self._other_symbols: Counter[tuple[str, str]] = Counter()
        self._console = console = LastingConsole(soft_wrap=True, highlight=False, markup=False, emoji=False)
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        self._progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)

    def say(self, line: str) -> None:
        self._console.print(line)

    def warn(self, message: str) -> None:
        warn(message)

    def error(self, message: str) -> None:
        fail(message)

    def sweep_started(self, run: RunWriter, pending: int, total: int) -> None:
        info, self._started = run.info, time.monotonic()
        resumed = f" ({total - pending} already done)" if run.resumed else ""
        self._console.print(
            f"{pending} case{'s' * (pending != 1)}{resumed}, scene {info.scene}, "
            f"{info.world_size} rank{'s' * (info.world_size != 1)} on the {info.device} device"
        )
        self._progress.add_task("", total=pending)
        self._progress.start()

    def sweep_ended(self, run: RunWriter, early: bool) -> None:
        if self._console.is_terminal:
            self._progress.stop()
        info, soc = run.info, self._config.soc
        if info.chip and soc not in (None, info.chip):
            warn(f"--soc {soc} is overridden by the detected chip, {info.chip}")
        for (op, symbol), cases in self._other_symbols.items():
            if self._config.operators.get(symbol) is not self._config.operators.get(op):
                self._console.print(
                    f"note: {cases} of {op}'s cases reach {symbol}, not the workbook's operator"
                )
        if early and not run.counts:
            return
        counts = ", ".join(f"{run.counts[status]} {status.value}" for status in Status if run.counts[status])
        counts += f" ({run.flaky_count} flaky)" if run.flaky_count else ""
        device = (
            "the cpu device, which says nothing about an NPU"
            if info.device == "cpu"
            else f"npu {info.chip or ''}"
        )
        elapsed = time.monotonic() - self._started
        self._console.print(
            f"{'stopped after ' if early else ''}{counts} in {elapsed:.1f} s on {device.strip()}"
        )
        if self._config.scene.purpose == "inputs":
            self._console.print("note: this scene only saves inputs, so no kernel was judged")
        self._console.print(f"record: {self._config.out / 'runs' / info.id}")

    def case_ended(self, record: CaseRecord) -> None:
        if record.symbol not in (None, record.op):
            self._other_symbols[record.op, str(record.symbol)] += 1
        word = "FLAKY" if record.is_flaky else record.status.value
        status = Text(word.ljust(5), _STYLES.get(word, "bold red"))
        self._console.print(status, Text(f"\n{_INDENT}".join(map(printable, _describe(record)))))
        self._progress.advance(self._progress.task_ids[0])


def _describe(record: CaseRecord) -> list[str]:
    finding = ": ".join(filter(None, (record.fault, record.message)))
    lines = [f"case {record.case_number}  {record.case_name}  {finding}".rstrip()]
    for output in record.wrong_outputs[:1]:
        for element in output.worst[:3]:
            place = f"rank {output.rank} {output.output}{element.index}"
            lines.append(f"{place}: expected {element.expected:.6g}, got {element.actual:.6g}")
    if record.is_flaky:
        lines.append(describe_flake(record.earlier_failures))
    if record.waiver:
        lines.append(f"waived: {record.waiver}")
    if record.timing:
        lines += describe_timing(record.timing)
    if record.unchecked_share:
        lines.append(
            f"note: {max(record.unchecked_share, 0.001):.1%} of the elements are not checked: "
            "they are NaN or inf as expected, or their noise would hide a 25% error"
        )
    lines += [f"note: {note}" for note in record.notes]
    if record.status not in (Status.PASS, Status.SKIP) and record.seconds.total:
        lines.append(f"rerun: {record.repro}")
    return lines
