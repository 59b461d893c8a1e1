"""The baseline of a performance run, and what the comparison does to the exit status."""

from pathlib import Path

from mc2_harness.engine.listener import Listener
from mc2_harness.errors import InputError
from mc2_harness.results.exit_status import FAILED, NOTHING_RAN, PASSED, is_red
from mc2_harness.results.record import RunInfo
from mc2_harness.results.regression import refuse_unlike
from mc2_harness.results.store import Run, load_earlier_run
from mc2_harness.results.timing import Change
from mc2_harness.scenes.performance.text import NOTHING_TO_COMPARE, count_changes, describe_case_change


def read_baseline(given: str, out: Path, current: RunInfo) -> Run:
    baseline = load_earlier_run(given, out, current.id)
    if baseline.info.id == current.id:
        raise InputError(f"--baseline {given} is this run itself: give an earlier run")
    if not any(record.valid_timing for record in baseline.records):
        raise InputError(f"--baseline {given}: that run has no valid timing")
    # The chip is known only once the workers are up.
    refuse_unlike(baseline.info, current.model_copy(update={"chip": baseline.info.chip}))
    return baseline


def report_regressions(run: Run, has_baseline: bool, listener: Listener) -> int:
    """Says how the run compares with its baseline, and returns the exit status for that.

    A resumed run keeps the regressions that it has found, whether or not --baseline is given again.
    """
    unjudged = Change(verdict="not compared")
    changes = [(each, each.timing.change or unjudged) for each in run.records if each.timing]
    slower = [(record, change) for record, change in changes if change.verdict == "slower"]
    if has_baseline:
        counts = count_changes(change for _, change in changes)
        listener.say(f"against the baseline: {counts or 'no case was timed'}")
    for record, change in slower:
        listener.say(f"regression: {describe_case_change(record, change)}")
    if has_baseline and all(change.verdict == "not compared" for _, change in changes):
        listener.error(NOTHING_TO_COMPARE)
        return NOTHING_RAN
    return FAILED if any(is_red(record) for record, _ in slower) else PASSED
