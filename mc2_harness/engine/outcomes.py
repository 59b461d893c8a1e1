"""Turns the ranks' outcome into a case's result."""

import re
from collections.abc import Sequence
from pathlib import Path

from mc2_harness.engine.subgroups import joined, verdicts_of_subgroups
from mc2_harness.launch.outcome import Outcome
from mc2_harness.results.ascend_logs.codes import is_refusal, meaning, summarize
from mc2_harness.results.files import writing
from mc2_harness.results.record import Margin, Result, Status

_STATUSES = {"error": Status.ERROR, "timeout": Status.TIMEOUT, "crash": Status.CRASH}
# CANN lacks the kernel, or this release of torch_npu lacks one of its arguments.
_NO_KERNEL = re.compile(r"561003|Unknown keyword argument \S+ for operator \S+npu::")
# dynamo puts a kernel's refusal behind a long list of its arguments.
_RAISED_IN_TRACING = re.compile(r"Dynamo failed to run FX node.*?: got (\w+\(.*)")


def result_of(outcome: Outcome, skip_reasons: Sequence[str]) -> Result:
    """`skip_reasons` say why a refusal is to be expected, and make it a SKIP."""
    result = _merged(outcome) if outcome.kind == "done" else _failure(outcome, skip_reasons)
    result.seconds.total = outcome.seconds
    return result


def keep_reports(outcome: Outcome, folder: Path) -> None:
    """Each rank's phase, Python stack and output."""
    with writing(folder):
        for report in outcome.reports:
            if outcome.kind != "done" or report.output:
                folder.mkdir(parents=True, exist_ok=True)
                head = f"rank {report.rank}, pid {report.pid}: {report.state}, in phase {report.phase!r}"
                text = f"{head}\n\n{report.stack}\n--- output ---\n{report.output}"
                (folder / f"rank{report.rank}.txt").write_text(text, "utf-8", "backslashreplace")


def explained(text: str) -> str:
    """An exception in one line, with the meaning of its code."""
    traced = _RAISED_IN_TRACING.search(text)
    return summarize(traced[1] if traced else text) + meaning(text)


def _merged(outcome: Outcome) -> Result:
    """The ranks reach their verdict together, but a pass is only a pass if each one says so."""
    results = [Result.model_validate(each) for each in outcome.results]
    result = joined(verdicts_of_subgroups(outcome.results))
    result.seconds.device = max(each.seconds.device for each in results)
    result.unchecked_share = max(each.unchecked_share for each in results)
    margins = [each.margin for each in results if each.margin]
    result.margin = Margin.worst_of(margins) if margins and result.status is Status.PASS else None
    return result


def _failure(outcome: Outcome, skip_reasons: Sequence[str]) -> Result:
    culprits_first = sorted(outcome.reports, key=lambda report: report.rank not in outcome.culprits)
    # After a crash, ignore the other ranks' errors.
    text = (
        "" if outcome.kind == "crash" else next(filter(None, (r.exception_text for r in culprits_first)), "")
    )
    if skip_reasons and outcome.kind == "error" and (is_refusal(text) or _NO_KERNEL.search(text)):
        message = f"{'; '.join(skip_reasons)}. The kernel refused it: {summarize(text)}"
        return Result(status=Status.SKIP, message=message)
    message = outcome.message + meaning(text)
    return Result(status=_STATUSES[outcome.kind], message=message, ranks=outcome.culprits)
