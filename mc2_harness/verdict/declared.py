"""Declared arithmetic: the calls that `fp32-rank-sum` adds, and the words that would explain a failure."""

from collections.abc import Collection, Iterator, Sequence
from copy import copy

from mc2_harness.cases.arithmetic import ALLOWANCES, FP32_RANK_SUM, SPLIT_K
from mc2_harness.golden.values import Outputs
from mc2_harness.golden.views import EVERYTHING, View
from mc2_harness.results.record import Result, Status
from mc2_harness.results.wording import name_ranks
from mc2_harness.tensors.probe import Recipe
from mc2_harness.tensors.specs import HostInputs, Role
from mc2_harness.verdict.call_checks import closer_check, first_check, sample_of
from mc2_harness.verdict.calls import Call, Method, adds_something, call_in_a_row, is_large
from mc2_harness.verdict.checks import malformation
from mc2_harness.verdict.rank_case import RankCase

# The ranks' terms get these sizes in turn. 16 bits cannot hold the sum of two, and fp32 holds that of all.
_TERM_SIZES = (2.0**8, 1.0, 2.0**-8)
# Far from the numbers of the other calls, which give their seeds.
_RANK_SUM_CALL = 1 << 28
# No design explains these, and some of them do not come back on a second call.
_NOT_ARITHMETIC = ("shape-or-dtype", "input-modified", "aliased", "stale", "nondeterministic")


def explanation(case: RankCase, calls: Sequence[Call], method: Method, failure: Result) -> str:
    """A clause that names the fewest words with which these calls pass. Empty if there are none."""
    words = [word for word in ALLOWANCES if word not in case.arithmetic]
    if failure.fault == "input-values":  # splitting K errs on any values, though its allowance may hide this
        words = [word for word in words if word != SPLIT_K]
    calls = [call for call in calls if adds_something(case, call)]
    if failure.fault in _NOT_ARITHMETIC or not words or not _passes(case, words, calls, method):
        return ""
    for word in reversed(words.copy()):
        fewer = [each for each in words if each != word]
        if fewer and _passes(case, fewer, calls, method):
            words = fewer
    return f". If the kernel is designed so, declare it: it passes with --arithmetic {','.join(words)}"


def _passes(case: RankCase, words: Collection[str], calls: Sequence[Call], method: Method) -> bool:
    declared, sampled = copy(case), method is Method.SAMPLED
    declared.arithmetic = (*case.arithmetic, *words)

    def is_right(call: Call) -> bool:
        checked = first_check(declared, call, sampled)
        if case.group.anyone(checked.in_doubt):
            checked = closer_check(declared, checked, sampled)
        return not case.group.anyone(checked.failed or bool(checked.cascade_objection))

    if SPLIT_K not in words:
        return all(map(is_right, calls))
    # This word changes the probe.
    if not all(is_right(call) for call in calls if not call.is_probe):
        return False
    return is_right(_call_on(case, declared.probe_inputs(), calls[0]))


def check_rank_sum(case: RankCase, passed: Result, calls: list[Call]) -> tuple[Result, list[Call]]:
    """Fails the case unless the ranks' terms are summed in fp32 and then rounded once.

    On the case's data a 16-bit sum is less than twice as far off, so this takes probes of its own.
    """
    view = sample_of(case) if is_large(case) else EVERYTHING
    is_quantised_sum = any(spec.role is Role.CALIBRATED for spec in case.specs.values())
    # A sum that adds the largest term last can be right by chance. Another rank has it in the second turn.
    for turn in range(2):
        inputs = _with_unequal_terms(case, turn)
        exact = {
            name: each
            for name, each in case.truth(inputs, view, with_noise=False).items()
            if not (each.is_copy or each.lossy) and each.format.bits == 16
        }
        if is_quantised_sum or not exact or case.group.size < len(_TERM_SIZES):
            passed.notes.append(
                f"{FP32_RANK_SUM} is not checked: it needs a plain sum of 3 or more 16-bit terms"
            )
            break
        call = _call_on(case, inputs, calls[0])
        by_rank = case.group.share(list(_differences(call, exact, view)))
        if ranks := [rank for rank, found in enumerate(by_rank) if found]:
            message = (
                f"{FP32_RANK_SUM} is declared, but {by_rank[ranks[0]][0]} (wrong on {name_ranks(ranks)})"
            )
            return Result(status=Status.FAIL, fault="low-precision", message=message, ranks=ranks), [call]
    return passed, calls


def _differences(call: Call, truth: Outputs, view: View) -> Iterator[str]:
    for name, value in truth.items():
        if found := malformation(name, call.outputs.get(name), value):
            yield found
            continue
        differs = view(call.outputs[name]) != value.data.to(value.format.host)
        # Near the format's largest number, a term may overflow.
        if count := int((differs & (value.data.abs() < value.format.largest / 2)).sum()):
            yield f"{count} of {differs.numel()} elements of {name} differ from the exact sum rounded once"


def _with_unequal_terms(case: RankCase, turn: int) -> HostInputs:
    """A probe on which each rank's term is still exact in 16 bits, and a partial sum of terms is not."""
    recipe = Recipe(case.probe_deviation, demands_precision=False, neutral=(Role.ADDEND,))
    inputs = case.probe_inputs(_RANK_SUM_CALL + turn, recipe)
    # One input of each term is scaled. Quantised operands have no room for that, and their scales do.
    scales = [name for name, spec in case.specs.items() if spec.role is Role.SCALE and not spec.shared]
    rows = [name for name, spec in case.specs.items() if spec.role in (Role.LEFT, Role.DATA)]
    wide_rows = [
        name for name in rows if case.specs[name].format.is_float and case.specs[name].format.bits > 8
    ]
    for name in wide_rows or scales[:1]:
        inputs[name] = inputs[name] * _TERM_SIZES[(case.group.rank + turn) % len(_TERM_SIZES)]
    return inputs


def _call_on(case: RankCase, inputs: HostInputs, like: Call) -> Call:
    assert like.cascade is not None
    [call] = call_in_a_row(case, [case.upload(inputs)], like.cascade)
    return call
