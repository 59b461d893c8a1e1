"""Runs each step in a process of its own, so that none can end or hold up the doctor. Imports no torch."""

import faulthandler
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial

from mc2_harness.errors import InputError
from mc2_harness.launch.processes import Child, interrupt
from mc2_harness.tools.doctor.causes import SEND_ARCHIVE, cause_of_error
from mc2_harness.tools.doctor.checkup import Checkup, Problem, StepResult, Suspect

_POLL_SECONDS = 0.05
_STOP_SECONDS = 10
_NO_TIME = Problem("NOT RUN", "no time was left", Suspect.NONE, "Use --steps, or raise --time-budget.")


@dataclass(frozen=True)
class Step:
    name: str
    run: Callable[[Checkup], None]
    needs: str | None = None
    suspect: Suspect = Suspect.TOOL
    """If its process hangs or dies."""
    share: float = 0.5
    """Of the time that is left, so that the others still run if it hangs."""


def run_steps(checkup: Checkup, steps: Sequence[Step], seconds: float) -> Generator[StepResult, None, None]:
    """Yields each result as it comes. After an interrupt, the remaining steps are marked as not run."""
    deadline = time.monotonic() + seconds
    try:
        for step in steps:
            checkup.known.steps[step.name] = StepResult(step.name)
            left = deadline - time.monotonic()
            if step.needs and not checkup.known.steps[step.needs].is_usable:
                checkup.step.problems.append(_blocked(checkup.known.steps[step.needs]))
            elif left <= 0:
                checkup.step.problems.append(_NO_TIME)
            else:
                share = left if step is steps[-1] else max(left * step.share, checkup.config.timeout)
                _run_apart(checkup, step, min(share, left))
            yield checkup.step
    finally:
        interrupted = Problem("NOT RUN", "the doctor was interrupted", Suspect.NONE, "Run it again.")
        for step in steps:
            result = checkup.known.steps.setdefault(step.name, StepResult(step.name))
            if not result.has_finished and all(each.level in ("WARN", "KNOWN") for each in result.problems):
                result.problems.append(interrupted)


def _blocked(needed: StepResult) -> Problem:
    if needed.status == "NOT RUN":
        return needed.problems[-1]
    return Problem("NOT RUN", f"the step {needed.name} failed", Suspect.NONE, "Fix that first.")


def _run_apart(checkup: Checkup, step: Step, seconds: float) -> None:
    began = time.monotonic()
    checkup.save()
    child = Child(partial(_run_here, checkup, step), keep=[])
    try:
        is_in_time = _ends_within(child, seconds)
    finally:
        _stop(child)
        checkup.take_saved()
        checkup.step.seconds = time.monotonic() - began
    if checkup.step.has_finished:
        return
    checkup.step.is_usable = False
    if not is_in_time and seconds < checkup.config.timeout:
        # Even one case may take longer, so this is no sign of a hang.
        checkup.step.problems.append(_NO_TIME)
        return
    if is_in_time:
        code = child.exit_code or 0
        what = f"its process ended early: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}"
        advice = f"Read {step.name}.log. {SEND_ARCHIVE}"
    else:
        what = f"it did not finish within {seconds:.0f} s"
        advice = f"Read {step.name}.log. If it was only slow, run it with --steps and a higher --time-budget."
    checkup.step.problems.append(Problem("FAIL", what, step.suspect, advice))


def _ends_within(child: Child, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not child.has_ended() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return child.has_ended()


def _stop(child: Child) -> None:
    """A sweep closes its record when it is terminated. A driver can keep a killed process from ending."""
    if not child.has_ended():
        os.kill(child.pid, signal.SIGTERM)
        if not _ends_within(child, _STOP_SECONDS):
            child.kill()
            _ends_within(child, _STOP_SECONDS)


def _run_here(checkup: Checkup, step: Step) -> None:
    log = os.open(checkup.folder / f"{step.name}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout = sys.stderr = os.fdopen(log, "w", 1, "utf-8", "backslashreplace")
    faulthandler.enable(log)
    signal.signal(signal.SIGTERM, interrupt)
    os.environ.update(checkup.known.variables, ASCEND_PROCESS_LOG_PATH=str(checkup.folder.absolute() / "log"))
    os.environ.setdefault("MC2_START_TIMEOUT", str(min(2 * checkup.config.timeout, 600)))
    try:
        step.run(checkup)
    except InputError as error:
        checkup.add("FAIL", str(error), *cause_of_error(str(error), Suspect.INSTALL))
    except Exception as error:
        traceback.print_exc()
        suspect = Suspect.INSTALL if isinstance(error, ImportError | OSError) else Suspect.TOOL
        checkup.add("FAIL", f"{type(error).__name__}: {error}", *cause_of_error(str(error), suspect))
    checkup.step.has_finished = True
    checkup.save()
