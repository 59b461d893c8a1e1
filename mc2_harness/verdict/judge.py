"""The verdict on some calls of a kernel, which all ranks reach together."""

from collections.abc import Sequence

from mc2_harness.op_interface.case import Case
from mc2_harness.results.record import Result, Status, WrongOutput
from mc2_harness.results.wording import name_ranks
from mc2_harness.verdict import standards
from mc2_harness.verdict.calls import Call, Method
from mc2_harness.verdict.diagnosis.diagnose import diagnose
from mc2_harness.verdict.looks import Look, closer_look, first_look
from mc2_harness.verdict.wrong_outputs import wrong_outputs


def judge(
    case: Case, calls: Sequence[Call], method: Method = Method.FULL, standard: str | None = None
) -> Result:
    """A named standard needs the whole truth, and judges the first call."""
    sampled = method is not Method.FULL
    looks = [first_look(case, call, sampled) for call in calls]
    result = Result(status=Status.PASS)
    if case.group.anyone(any(look.in_doubt for look in looks)):
        if method is Method.SAMPLED_FIRST:
            return judge(case, calls)
        looks = [closer_look(case, look, sampled) for look in looks]
        result = _findings(case, looks)
    if standard and result.status is not Status.ERROR:
        result = _by_standard(case, looks[0], standard, result)

    result.method = "sampled" if sampled else "full"
    comparisons = looks[0].comparisons.values()
    elements = sum(comparison.expected.numel() for comparison in comparisons)
    result.unchecked_share = sum(comparison.unchecked for comparison in comparisons) / max(elements, 1)
    if any(look.call.is_probe and not look.exact for look in looks):
        result.notes.append("the cascade is not exact on the probe either, so noise units judged it")
    return result


def objection_of(case: Case, look: Look, standard: str) -> str | None:
    """This rank's objection under a named standard, from a look at the whole of a call with a cascade."""
    assert look.call.cascade is not None
    found = list(look.malformations)
    for name, comparison in look.comparisons.items():
        truth, cascade = look.truth[name], look.call.cascade[name].data
        objection = standards.objection(
            standard,
            actual=comparison.actual if truth.is_copy else look.call.outputs[name],
            cascade=comparison.expected if truth.is_copy else cascade,
            truth=comparison.expected,
            established_rule=case.operator.established_rule,
            copied=truth.is_copy,
        )
        if objection:
            found.append(f"{name}: {objection}")
    return found[0] if found else None


def _findings(case: Case, looks: Sequence[Look]) -> Result:
    unusable = next(filter(None, (look.cascade_objection for look in looks)), None)
    by_rank = case.group.share([unusable, any(look.failed for look in looks)])
    if culprits := [rank for rank, (objection, _) in enumerate(by_rank) if objection]:
        message = (
            f"the cascade cannot serve as a benchmark: {by_rank[culprits[0]][0]} ({name_ranks(culprits)})"
        )
        return Result(status=Status.ERROR, message=message, ranks=culprits)
    wrong = [rank for rank, (_, failed) in enumerate(by_rank) if failed]
    if not wrong:
        return Result(status=Status.PASS)
    shared = case.group.share([output.model_dump() for output in wrong_outputs(looks, case.group.rank)])
    fault, sentence = diagnose(case, looks)
    return Result(
        status=Status.FAIL,
        fault=fault,
        message=f"{sentence} (wrong on {name_ranks(wrong)})",
        ranks=wrong,
        wrong_outputs=[WrongOutput(**output) for outputs in shared for output in outputs],
    )


def _by_standard(case: Case, look: Look, standard: str, default: Result) -> Result:
    objections = case.group.share(objection_of(case, look, standard))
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
