"""Reads CANN's log files and deals their ERROR lines out to the cases that caused them."""

import os
import re
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from mc2_harness.results.ascend_logs.codes import explain

# A device stamps its side of a fault some seconds after the host does.
DEVICE_DELAY_SECONDS = 10.0

_LINE = re.compile(
    r"\[(?P<level>[A-Z]+)\] (?P<module>\w+)\((?P<pid>\d+),.*?\):"
    r"(?P<second>\d{4}-\d\d-\d\d-\d\d:\d\d:\d\d)\.(?P<milli>\d{3})\.(?P<micro>\d{3}) ?(?P<text>.*)"
)


@dataclass(frozen=True)
class LogLine:
    level: str
    module: str
    pid: int
    # Local time, as CANN writes it.
    time: datetime
    text: str


@dataclass(frozen=True)
class ErrorLine:
    timestamp: float
    on_device: bool
    # path:line:text
    located: str


@dataclass
class CaseErrors:
    plog: list[str] = field(default_factory=list)
    device: list[str] = field(default_factory=list)


def log_root(environment: Mapping[str, str] = os.environ) -> Path:
    """Where CANN writes its logs under these variables."""
    if root := environment.get("ASCEND_PROCESS_LOG_PATH"):
        return Path(root)
    return Path(environment.get("ASCEND_WORK_PATH") or Path.home() / "ascend") / "log"


def parse(line: str) -> LogLine | None:
    match = _LINE.search(line)
    if not match:
        return None
    try:
        time = datetime.fromisoformat(f"{match['second']}.{match['milli']}{match['micro']}")
    except ValueError:
        return None
    return LogLine(match["level"], match["module"], int(match["pid"]), time, match["text"].rstrip())


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open(encoding="utf-8", errors="replace", newline="\n") as file:
        yield from enumerate((line.rstrip() for line in file), 1)


def error_lines(
    root: Path, start: datetime, end: datetime, pids: Collection[int] | None = None
) -> list[ErrorLine]:
    """The ERROR lines stamped from start to end, oldest first.

    `pids` filters host lines only: a device has processes of its own.
    """
    found = []
    for on_device, pattern in ((False, "plog-*.log"), (True, "device-*.log")):
        latest = end.timestamp() + on_device * DEVICE_DELAY_SECONDS
        for path in sorted(root.rglob(pattern)):
            for line, located in _errors_in(path, written_since=start):
                ours = on_device or pids is None or line.pid in pids
                if ours and start.timestamp() <= line.time.timestamp() <= latest:
                    found.append(ErrorLine(line.time.timestamp(), on_device, located))
    return sorted(found, key=lambda line: line.timestamp)


def _errors_in(path: Path, written_since: datetime) -> Iterator[tuple[LogLine, str]]:
    # CANN deletes old files as it writes, and other users' files may be closed to us.
    with suppress(FileNotFoundError, PermissionError):
        # File times are coarser than log times.
        if path.stat().st_mtime < written_since.timestamp() - DEVICE_DELAY_SECONDS:
            return
        for number, text in numbered_lines(path):
            if "[ERROR]" in text and (line := parse(text)) and line.level == "ERROR":
                yield line, f"{path}:{number}:{text}"


def attach(lines: Sequence[ErrorLine], windows: Sequence[tuple[datetime, datetime]]) -> list[CaseErrors]:
    """The lines of each (start, end) window. A line goes to at most one.

    A late device line can fall into a later case's window, so it goes to a recent case whose host
    lines show a fault on the device, and only failing that to the case that started last.
    """
    errors = [CaseErrors() for _ in windows]
    spans = sorted((start.timestamp(), end.timestamp(), i) for i, (start, end) in enumerate(windows))
    for line in lines:
        if not line.on_device and (owner := _owner(spans, line, 0.0)) is not None:
            errors[owner].plog.append(line.located)
    faulted = [span for span in spans if _shows_device_fault(errors[span[2]].plog)]
    for line in lines:
        if line.on_device:
            owners = (_owner(candidates, line, DEVICE_DELAY_SECONDS) for candidates in (faulted, spans))
            if (owner := next((index for index in owners if index is not None), None)) is not None:
                errors[owner].device.append(line.located)
    return errors


def _owner(spans: Sequence[tuple[float, float, int]], line: ErrorLine, delay: float) -> int | None:
    started = bisect_right(spans, line.timestamp, key=lambda span: span[0])
    if not started:
        return None
    _, end, index = spans[started - 1]
    return index if line.timestamp <= end + delay else None


def _shows_device_fault(host_lines: list[str]) -> bool:
    return any(e.cause in ("kernel", "peer") for e in explain("\n".join(host_lines)))
