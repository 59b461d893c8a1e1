"""Checks a call: first in the cheapest way that can clear it, and closely only if some rank has doubts."""

import math
from dataclasses import dataclass, field, replace
from itertools import chain

from mc2_harness.golden.values import Outputs
from mc2_harness.golden.views import EVERYTHING, Chosen, Projection, Sample, Selection, View
from mc2_harness.tensors.specs import Role
from mc2_harness.verdict import checks
from mc2_harness.verdict.calls import Call, run_cascade
from mc2_harness.verdict.checks import Comparison
from mc2_harness.verdict.rank_case import RankCase
from mc2_harness.verdict.screen import suspect_columns

_LEAST_SAMPLED_COLUMNS = 16
_SAMPLED_ELEMENTS = 4096
_ELEMENTS_AT_ONCE = 1 << 20


@dataclass
class CallCheck:
    """One call on this rank, compared with its truth within a view."""

    call: Call
    view: View
    truth: Outputs
    exact: bool
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    malformations: list[str] = field(default_factory=list)
    suspects: list[int] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        broken = self.malformations or self.call.damage or self.call.overwritten
        return bool(broken) or any(comparison.failed for comparison in self.comparisons.values())

    def is_exact(self, name: str) -> bool:
        """Whether this output must equal its truth."""
        return self.exact and not (self.truth[name].lossy and self.truth[name].layers)

    @property
    def cascade_objection(self) -> str | None:
        return next(filter(None, (each.cascade_objection for each in self.comparisons.values())), None)

    @property
    def in_doubt(self) -> bool:
        return self.failed or bool(self.suspects or self.cascade_objection)


def check_call(case: RankCase, call: Call, view: View, exact: bool, with_noise: bool = True) -> CallCheck:
    truth = case.in_round(call.routing_round).truth(call.inputs, view, with_noise, call.is_probe and exact)
    return compare(case, call, view, truth, exact)


def compare(case: RankCase, call: Call, view: View, truth: Outputs, exact: bool) -> CallCheck:
    case.rank.phase("checking")
    checked = CallCheck(call, view, truth, exact, malformations=list(call.malformations))
    # A few columns chosen for their errors say nothing of the whole.
    on_the_whole = not isinstance(view, Chosen)
    for name, expected in truth.items():
        cascade = call.cascade[name].data if call.cascade else None
        if malformation := checks.malformation(name, call.outputs.get(name), expected):
            checked.malformations.append(malformation)
        elif expected.is_copy:
            checked.comparisons[name] = checks.compare_bits(call.outputs[name], expected, cascade)
        elif checked.is_exact(name):
            checked.comparisons[name] = checks.compare_exactly(view(call.outputs[name]), expected)
        else:
            checked.comparisons[name] = checks.compare_within_noise(
                view(checks.decoded(call.outputs[name], expected)),
                expected,
                None if cascade is None else view(checks.decoded(cascade, expected)),
                case.device.saturates,
                on_the_whole,
                call.is_probe,
            )
    return checked


def first_check(case: RankCase, call: Call, sampled: bool) -> CallCheck:
    if call.is_probe:
        view = Projection() if case.traits.linear_in_columns else EVERYTHING
        return check_call(case, call, view, exact=True, with_noise=case.traits.is_lossy)
    return _screened(check_call(case, call, sample_of(case) if sampled else EVERYTHING, exact=False))


def check_repeat(case: RankCase, call: Call, original: CallCheck) -> CallCheck:
    """It needs no truth of its own, and so does not communicate."""
    if call.outputs is original.call.outputs and not call.malformations:
        return replace(original, call=call)
    return _screened(compare(case, call, original.view, original.truth, original.exact))


def _screened(checked: CallCheck) -> CallCheck:
    call, truth = checked.call, checked.truth
    if isinstance(checked.view, Sample):
        assert call.cascade is not None
        for name in (name for name in checked.comparisons if not truth[name].is_copy):
            checked.suspects += suspect_columns(
                call.outputs[name], call.cascade[name], truth[name], checked.view
            )
    return checked


def closer_check(case: RankCase, first: CallCheck, sampled: bool) -> CallCheck:
    """Settles the doubts of a first check. The result's view is a Selection."""
    call, group, case = first.call, case.group, case.in_round(first.call.routing_round)
    if call.is_probe:
        return _closer_check_of_probe(case, first, sampled) if group.anyone(first.in_doubt) else first
    return _search(case, first, first.suspects) if sampled else first


def sample_of(case: RankCase) -> Selection:
    return Sample(max(_SAMPLED_ELEMENTS // _rows(case), _LEAST_SAMPLED_COLUMNS))


def _closer_check_of_probe(case: RankCase, first: CallCheck, sampled: bool) -> CallCheck:
    cascade = run_cascade(case, case.upload(first.call.inputs))
    call = replace(first.call, cascade=cascade)
    cascade_as_kernel = Call(True, call.inputs, {name: value.data for name, value in cascade.items()})
    exact = not case.group.anyone(compare(case, cascade_as_kernel, first.view, first.truth, True).failed)
    if not sampled:
        return check_call(case, call, EVERYTHING, exact)
    suspects: list[int] = []
    for name in (name for name in first.comparisons if not first.truth[name].is_copy):
        differs = (call.outputs[name] != cascade[name].data).flatten(0, -2).any(0)
        suspects += differs.nonzero().flatten().tolist() if exact else range(len(differs))
    return _search(case, check_call(case, call, sample_of(case), exact), suspects)


def _search(case: RankCase, on_sample: CallCheck, own_suspects: list[int]) -> CallCheck:
    """The first batch of suspect columns in which some rank finds a fault; else the check of the sample."""
    if case.group.anyone(bool(on_sample.malformations or on_sample.cascade_objection)):
        return on_sample
    suspects = sorted(set(chain(*case.group.share(own_suspects))))
    batches = math.ceil(len(suspects) / max(_ELEMENTS_AT_ONCE // _rows(case), 1))
    context = range(_LEAST_SAMPLED_COLUMNS)  # tells a wrong element from a wrong row
    # Each batch spans all the suspects. Once the sample has failed, one is enough to show the fault's extent.
    for batch in range(min(batches, 1) if case.group.anyone(on_sample.failed) else batches):
        view = Chosen(sorted({*context, *suspects[batch::batches]}))
        checked = check_call(case, on_sample.call, view, on_sample.exact)
        if case.group.anyone(checked.in_doubt):
            return checked
    return on_sample


def _rows(case: RankCase) -> int:
    """Of the output, roughly; the same on every rank."""
    widths = [spec.shape[-1] for spec in case.operator.inputs(0) if spec.role is Role.RIGHT]
    return max(case.traits.workload.output_elements // max([*widths, 1]), 1)
