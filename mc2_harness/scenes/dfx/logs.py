"""Finds each case's lines in CANN's logs, by the time at which the case started."""

import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from itertools import pairwise
from pathlib import Path

from mc2_harness.results.ascend_logs.lines import attach, error_lines, log_root
from mc2_harness.results.files import writing

# The record keeps this many lines of each log. The files keep all.
MOST_LOG_LINES = 24
# In the run's folder on each server, so by that server's clock: lines of "time pid case-folder".
STARTS = "starts.txt"


def note_start(case_folder: str, out: Path) -> None:
    starts = _starts_file(case_folder, out)
    with writing(starts):
        starts.parent.mkdir(parents=True, exist_ok=True)
        with starts.open("a", encoding="utf-8") as file:
            file.write(f"{time.time():.6f} {os.getpid()} {case_folder}\n")


def _starts_file(case_folder: str, out: Path) -> Path:
    return out / Path(case_folder).parents[1] / STARTS


def logs_of(folders: Sequence[str], out: Path) -> dict[str, dict[str, list[str]]]:
    """This server's ERROR lines, by the folder of the case that had started last."""
    if not folders or not (path := _starts_file(folders[0], out)).exists():
        return {}
    starts: dict[str, datetime] = {}
    pids = set()
    for line in path.read_bytes().decode(errors="replace").split("\n"):
        match line.split(" ", 2):
            case [seconds, pid, folder] if folder in folders:
                starts.setdefault(folder, datetime.fromtimestamp(float(seconds)))
                pids.add(int(pid))
    if not starts:
        return {}
    times = [*starts.values(), datetime.now()]
    by_case = attach(error_lines(log_root(), times[0], times[-1], pids), list(pairwise(times)))
    return {
        folder: {log: lines[: 10 * MOST_LOG_LINES] for log, lines in asdict(errors).items()}
        for folder, errors in zip(starts, by_case, strict=True)
    }
