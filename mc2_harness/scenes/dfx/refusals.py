"""Judges a DFX case from what its ranks raised and what CANN logged."""

import re
from collections.abc import Sequence

from mc2_harness.engine.outcomes import explained
from mc2_harness.engine.planned import Planned
from mc2_harness.launch.blame import raised_by_itself, uneven_groups
from mc2_harness.launch.outcome import Outcome, RankReport
from mc2_harness.results.ascend_logs.codes import explain, is_refusal
from mc2_harness.results.ascend_logs.lines import CaseErrors, parse
from mc2_harness.results.record import DfxEvidence, Result, Status
from mc2_harness.results.wording import name_ranks
from mc2_harness.scenes.dfx.logs import MOST_LOG_LINES
from mc2_harness.scenes.dfx.ranks import KERNEL_PHASES

_NEVER_A_PASS = ("environment", "peer", "kernel")


def judge_dfx(case: Planned, outcome: Outcome, plain: Result, logs: CaseErrors, device: str) -> Result:
    """`plain` is what any other scene makes of the outcome."""
    if plain.status is Status.SKIP:
        return plain
    raisers = [report for report in outcome.reports if raised_by_itself(report)]
    result = plain
    if case.is_illegal and outcome.kind == "done":
        result = _accepted(outcome.reports)
    elif case.is_illegal and outcome.kind == "error" and raisers:
        assert case.operator is not None
        result = (
            _trouble(raisers, logs, plain)
            or _wrong_error(raisers, logs, case.operator.expect_error, plain)
            or _refused(raisers, outcome.reports, device)
        )
    elif raisers and is_refusal(raisers[0].exception_text):
        result.notes.append("if the row is meant to be refused, give it an expect_error cell")
    texts = (report.exception_text for report in (*raisers, *outcome.reports))
    result.refusal = DfxEvidence(
        exception=next(filter(None, texts), ""),
        plog_errors=logs.plog[:MOST_LOG_LINES],
        device_errors=logs.device[:MOST_LOG_LINES],
    )
    result.seconds = plain.seconds
    result.notes = plain.notes + result.notes if result is not plain else result.notes
    return result


def _accepted(reports: Sequence[RankReport]) -> Result:
    ranks = [report.rank for report in reports]
    message = f"the row is illegal, but the kernel accepted it on {name_ranks(ranks)}"
    return Result(status=Status.FAIL, fault="unknown", message=message, ranks=ranks)


def _trouble(raisers: Sequence[RankReport], logs: CaseErrors, plain: Result) -> Result | None:
    """An error that says nothing about the row."""
    if not all(map(_reached_kernel, raisers)):
        return _error(plain, f"the row did not reach the kernel: {plain.message}")
    evidence = "\n".join([*(report.exception_text for report in raisers), *logs.plog])
    causes = [each for each in explain(evidence) if each.cause in _NEVER_A_PASS]
    causes += [each for each in explain("\n".join(logs.device)) if each.cause == "kernel"]
    if not causes:
        return None
    cause = causes[0]
    sentence = "" if cause.sentence in plain.message else f" [{cause.code}] {cause.sentence}"
    return _error(plain, f"this error is not a refusal of the row: {plain.message}{sentence}")


def _reached_kernel(report: RankReport) -> bool:
    # dynamo raises Unsupported for a graph break, and also around what a traced kernel raises.
    broke_graph = report.exception_type == "Unsupported" and not is_refusal(report.exception_text)
    return report.phase in KERNEL_PHASES and report.exception_type != "RanEagerly" and not broke_graph


def _wrong_error(
    raisers: Sequence[RankReport], logs: CaseErrors, expected: str | None, plain: Result
) -> Result | None:
    if not expected:
        others = [report for report in raisers if not _refuses(report, logs)]
        return _error(plain, f"this error is not a refusal of the row: {plain.message}") if others else None
    others = [report for report in raisers if not _says(report, logs, expected)]
    if not others:
        return None
    ranks = [report.rank for report in others]
    message = f"the error on {name_ranks(ranks)} does not contain {expected!r}: {explained(_text(others[0]))}"
    return Result(status=Status.FAIL, fault="unknown", message=message, ranks=ranks)


def _refused(raisers: Sequence[RankReport], reports: Sequence[RankReport], device: str) -> Result:
    refusers = name_ranks(report.rank for report in raisers)
    if accepting := [report for report in reports if report.state == "returned"]:
        result = _accepted(accepting)
        result.message += f", though {refusers} refused it"
        return result
    others = [report.rank for report in reports if report not in raisers]
    # On an NPU a kernel's own communication is not counted, so a waiting rank looks like a hung one.
    if device == "cpu" and (hung := sorted(set(others) - _in_a_collective(reports))):
        message = f"{refusers} refused it, but {name_ranks(hung)} hung outside any collective"
        return Result(status=Status.TIMEOUT, message=message, ranks=hung)
    notes = [f"only {refusers} refused it, and left {name_ranks(others)} waiting"] if others else []
    return Result(status=Status.PASS, message=f"refused: {explained(_text(raisers[0]))}", notes=notes)


def _in_a_collective(reports: Sequence[RankReport]) -> set[int]:
    groups = uneven_groups(reports).values()
    return {rank for counts in groups for rank in counts if counts[rank] > min(counts.values())}


def _refuses(report: RankReport, logs: CaseErrors) -> bool:
    # Only the traceback shows that a graph converter raised it, and only the plog may hold the code.
    text = report.exception_text
    in_converter = any(each.code == "converter-refusal" for each in explain(report.stack))
    return in_converter or is_refusal(text) or is_refusal("\n".join([text, *_own_plog(report, logs)]))


def _says(report: RankReport, logs: CaseErrors, expected: str) -> bool:
    logged = (line.split(":", 2)[-1] for line in (*_own_plog(report, logs), *logs.device))
    return any(_holds(text, expected) for text in (_text(report), *logged))


def _own_plog(report: RankReport, logs: CaseErrors) -> list[str]:
    """One rank's refusal is no excuse for what another raised."""
    return [line for line in logs.plog if (parsed := parse(line)) and parsed.pid == report.pid]


def _text(report: RankReport) -> str:
    return f"{report.exception_type}: {report.exception_text}"


def _holds(text: str, expected: str) -> bool:
    """A number matches only a whole number, so that 161002 is not found in a time or a pid."""
    text, expected = " ".join(text.split()), " ".join(expected.split())
    return bool(re.search(rf"(?<![\d.]){expected}(?!\d)", text)) if expected.isdecimal() else expected in text


def _error(plain: Result, message: str) -> Result:
    return Result(status=Status.ERROR, message=message, ranks=plain.ranks)
