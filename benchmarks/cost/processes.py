"""Times a command, and watches the memory of its processes from outside."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
_POLL_SECONDS = 0.02


class Unmeasured(Exception):
    """A run did not do its work, so its figures would mean nothing."""


@dataclass
class Run:
    seconds: float = 0.0
    device_seconds: float = 0.0
    exit_status: int = 0
    output: str = ""
    leader_peak: int = 0
    rank_peak: int = 0
    """Resident bytes of the greediest rank."""

    def require(self, holds: bool, what: str) -> None:
        if not holds:
            raise Unmeasured(f"{what} (exit status {self.exit_status})\n{self.output[-2000:]}")


def python(*arguments: object, watched_ranks: int = 0, **environment: str) -> Run:
    """Memory is watched only when the number of ranks is given, because that costs a little time."""
    run = Run()
    # A file, where a pipe would stay open for as long as any descendant lives.
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, *map(str, arguments)]
        start = time.perf_counter()
        with subprocess.Popen(
            command, cwd=ROOT, env=os.environ | environment, stdout=output, stderr=output
        ) as process:
            watcher = threading.Thread(target=_watch, args=(process, watched_ranks, run), daemon=True)
            watcher.start()
            run.exit_status = process.wait()
        run.seconds = time.perf_counter() - start
        watcher.join()
        output.seek(0)
        run.output = output.read()
    run.require(bool(run.rank_peak) or not watched_ranks, "the ranks were never seen")
    return run


def _watch(process: subprocess.Popen[bytes], ranks: int, run: Run) -> None:
    pids: set[int] = set()
    while ranks and process.returncode is None:
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            run.leader_peak = max(run.leader_peak, _peak(process.pid))
            if len(pids) < ranks:
                family = psutil.Process(process.pid).children(recursive=True)
                pids.update(each.pid for each in family if _is_rank(each.pid))
            for pid in pids:
                run.rank_peak = max(run.rank_peak, _peak(pid))
        time.sleep(_POLL_SECONDS)


def _is_rank(pid: int) -> bool:
    return any("gloo" in name.read_text() for name in Path(f"/proc/{pid}/task").glob("*/comm"))


def _peak(pid: int) -> int:
    """Linux keeps the high-water mark, so a peak between two looks is not lost."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0
