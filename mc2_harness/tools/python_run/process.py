"""Runs the command line in a new process, because the caller has its own threads, signals and settings."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import mc2_harness
from mc2_harness.op_interface import SHIPPED_PACKAGE
from mc2_harness.results.exit_status import NOTHING_RAN
from mc2_harness.results.record import CaseRecord, Status
from mc2_harness.results.store import load_run

OUR_FOLDER = Path(mc2_harness.__file__).parents[1]
_STOP_SECONDS = 10
_OUTPUT_SHOWN = 2000
# The established tool's flags. Newer flags have hyphens.
_WITH_UNDERSCORES = (
    "world_size",
    "weight_same",
    "server_num",
    "server_index",
    "dev_num",
    "master_ip",
    "master_port",
)
_REPEATED = ("plugin",)
_SHORT = {"k": "--grep", "x": "--stop-on-failure"}
# Our packages come from our own folder. Every other import finds what it would find in the caller.
_PROGRAM = """
import sys
sys.path[:] = [{root!r}, *{paths!r}]
import mc2_test, {shipped}
del sys.path[0]
sys.argv[0] = mc2_test.__file__
mc2_test.run()
"""


@dataclass(frozen=True)
class FinishedRun:
    results: list[CaseRecord]
    """The lines of the run's results.jsonl."""
    exit_status: int
    folder: Path | None
    """The folder of the run's record. None if the process ended before it had one."""
    output: str = field(repr=False)
    """All that the command printed."""

    def assert_passed(self) -> None:
        """Raises AssertionError unless every case that was asked for is a PASS."""
        __tracebackhide__ = True
        problems = [describe(each) for each in self.results if each.status is not Status.PASS]
        if not problems and (self.exit_status or not self.results):
            problems = [f"the run ended with status {self.exit_status} after {len(self.results)} result(s):"]
            problems.append(self.output[-_OUTPUT_SHOWN:])
        if problems:
            raise AssertionError("\n".join(problems))


def describe(result: CaseRecord) -> str:
    words = filter(None, (f"{result.status.value} {result.case_name}", result.fault, result.message))
    return f"{': '.join(words)}\n  rerun: {result.repro}"


def flag_words(keyword: str, value: object) -> list[str]:
    flag = f"--{keyword if keyword in _WITH_UNDERSCORES else keyword.replace('_', '-')}"
    flag = _SHORT.get(keyword, flag)
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    if not isinstance(value, list | tuple):
        return [f"{flag}={value}"]
    return [f"{flag}={each}" for each in value] if keyword in _REPEATED else [flag, *map(str, value)]


def run_command(words: Sequence[str]) -> FinishedRun:
    """Raises ValueError, with the command's own line, if it refuses the words."""
    program = _PROGRAM.format(root=str(OUR_FOLDER), paths=list(map(str, sys.path)), shipped=SHIPPED_PACKAGE)
    # With torchrun's variable, the new process would take itself for one rank of the caller's job.
    environment = {name: value for name, value in os.environ.items() if name != "TORCHELASTIC_RUN_ID"}
    with subprocess.Popen(
        [sys.executable, "-c", program, *words],
        env=environment | {"PYTHONIOENCODING": "utf-8"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        try:
            output = process.communicate()[0]
        except BaseException:
            _stop(process)
            raise
    # Not `latest`: that may be an earlier run, or another one in the same folder.
    records = re.findall(r"^record: (.+)$", output, re.MULTILINE)
    folder = Path(records[-1]).resolve() if records else None
    results = load_run(folder).records if folder else []
    errors = re.findall(r"^error: (.+)$", output, re.MULTILINE)
    if process.returncode == NOTHING_RAN and errors and not results:
        raise ValueError(errors[-1])
    return FinishedRun(results, process.returncode, folder, output)


def _stop(process: subprocess.Popen[str]) -> None:
    """The leader closes its record when it is terminated. Its workers die with it."""
    try:
        process.terminate()
        process.communicate(timeout=_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        pass
    finally:
        process.kill()
        process.wait()
