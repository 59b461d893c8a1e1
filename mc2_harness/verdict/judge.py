"""The verdict on some calls of a kernel, which all ranks reach together."""

from collections.abc import Sequence

from mc2_harness.op_interface.extras import extras_of
from mc2_harness.results.record import Margin, Result, Status, WrongOutput
from mc2_harness.results.wording import name_ranks
from mc2_harness.tensors.formats import BF16, FP16, FP32
from mc2_harness.verdict import standards
from mc2_harness.verdict.call_checks import CallCheck, check_repeat, closer_check, first_check
from mc2_harness.verdict.calls import Call, Method, adds_something
from mc2_harness.verdict.coverage import gaps, is_partly_unjudged, why_unjudged
from mc2_harness.verdict.diagnosis.diagnose import diagnose
from mc2_harness.verdict.rank_case import RankCase
from mc2_harness.verdict.wrong_outputs import wrong_outputs

_STANDARD_FORMATS = (FP16, BF16, FP32)


def judge(
    case: RankCase, calls: Sequence[Call], method: Method = Method.FULL, standard: str | None = None
) -> Result:
    """A named standard needs the whole truth, and judges the first call."""
    sampled = method is not Method.FULL
    call_checks: list[CallCheck] = []
    for call in calls:
        repeated = (check_repeat(case, call, each) for each in call_checks if each.call is call.repeats)
        call_checks.append(next(repeated, None) or first_check(case, call, sampled))
    result = Result(status=Status.PASS)
    if case.group.anyone(any(checked.in_doubt for checked in call_checks) or is_partly_unjudged(call_checks)):
        if method is Method.SAMPLED_FIRST:
            return judge(case, calls)
        call_checks = [
            closer_check(case, each, sampled) for each in call_checks if adds_something(case, each.call)
        ]
        result = _findings(case, call_checks)
    if standard and result.status is not Status.ERROR:
        result = _by_standard(case, call_checks[0], standard, result)

    result.method = "sampled" if sampled else "full"
    comparisons = call_checks[0].comparisons.values()
    elements = sum(comparison.expected.numel() for comparison in comparisons)
    result.unchecked_share = sum(comparison.unchecked for comparison in comparisons) / max(elements, 1)
    if any(checked.call.is_probe and _needs_a_note(case, checked) for checked in call_checks):
        result.notes.append("the cascade is not exact on the probe either, so noise units judged it")
    if result.status is Status.PASS and not call_checks[0].call.is_probe:
        result.notes += gaps(case, call_checks[0])
        result.margin = _margin(case, call_checks[0], standard)
    for checked in call_checks:
        checked.call.view = checked.view
    return result


def _needs_a_note(case: RankCase, checked: CallCheck) -> bool:
    """Whether a probe was not exact. After `ops.apply` or a second matmul none is, so those get no note."""
    is_lossy = any(each.lossy and not each.shares_noise for each in checked.truth.values())
    return not checked.exact or (is_lossy and not case.traits.chains_products)


def _margin(case: RankCase, checked: CallCheck, standard: str | None) -> Margin:
    margins, call = [], checked.call
    for name, comparison in checked.comparisons.items():
        margin = Margin(worst_units=comparison.worst_units, rms_units=comparison.rms_units)
        if (
            standard
            and call.cascade
            and checked.truth[name].format in _STANDARD_FORMATS
            and not checked.truth[name].is_copy
        ):
            ratios = standards.ratios_of(
                standard,
                actual=call.outputs[name],
                cascade=call.cascade[name].data,
                truth=comparison.expected,
                established_rule=extras_of(case.operator).established_rule,
            )
            margin.ratios = {ratio.measure: ratio.value for ratio in ratios}
        margins.append(margin)
    return Margin.worst_of(margins)


def objection_of(case: RankCase, checked: CallCheck, standard: str) -> str | None:
    """This rank's objection under a named standard, from a check of the whole of a call with a cascade."""
    assert checked.call.cascade is not None
    found = list(checked.malformations)
    for name, comparison in checked.comparisons.items():
        truth, cascade = checked.truth[name], checked.call.cascade[name].data
        if not truth.is_copy and truth.format not in _STANDARD_FORMATS:
            # The standards have no rule for quantised results, so the default checks decide.
            found += [f"{name}: it fails the default checks"] * comparison.failed
            continue
        objection = standards.objection(
            standard,
            actual=comparison.actual if truth.is_copy else checked.call.outputs[name],
            cascade=comparison.expected if truth.is_copy else cascade,
            truth=comparison.expected,
            established_rule=extras_of(case.operator).established_rule,
            copied=truth.is_copy,
        )
        if objection:
            found.append(f"{name}: {objection}")
    return found[0] if found else None


def _findings(case: RankCase, call_checks: Sequence[CallCheck]) -> Result:
    unusable = next(filter(None, (checked.cascade_objection for checked in call_checks)), None)
    by_rank = case.group.share([unusable, any(checked.failed for checked in call_checks)])
    if culprits := [rank for rank, (objection, _) in enumerate(by_rank) if objection]:
        message = (
            f"the cascade cannot serve as a benchmark: {by_rank[culprits[0]][0]} ({name_ranks(culprits)})"
        )
        return Result(status=Status.ERROR, message=message, ranks=culprits)
    wrong = [rank for rank, (_, failed) in enumerate(by_rank) if failed]
    if not wrong:
        reason = why_unjudged(case.group, call_checks)
        return Result(status=Status.ERROR, message=reason) if reason else Result(status=Status.PASS)
    shared = case.group.share([output.model_dump() for output in wrong_outputs(call_checks, case.group.rank)])
    fault, sentence = diagnose(case, call_checks)
    return Result(
        status=Status.FAIL,
        fault=fault,
        message=f"{sentence} (wrong on {name_ranks(wrong)})",
        ranks=wrong,
        wrong_outputs=[WrongOutput(**output) for outputs in shared for output in outputs],
    )


def _by_standard(case: RankCase, checked: CallCheck, standard: str, default: Result) -> Result:
    objections = case.group.share(objection_of(case, checked, standard))
    wrong = [rank for rank, objection in enumerate(objections) if objection]
    if not wrong:
        disagreement = (
            f"{standard} passes it, but the default checks do not: {default.fault}: {default.message}"
        )
        return Result(status=Status.PASS, message=disagreement if default.status is Status.FAIL else "")
    message = f"{standard} fails it: {objections[wrong[0]].rstrip('.')} ({name_ranks(wrong)})"
    if default.status is Status.PASS:
        return Result(
            status=Status.FAIL,
            fault="unknown",
            message=f"{message}, but the default checks pass it",
            ranks=wrong,
        )
    return default.model_copy(update={"message": f"{default.message}; {message}", "ranks": wrong})
