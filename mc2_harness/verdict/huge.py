"""The verdict on outputs so large that only one of them may be held at a time."""

from dataclasses import replace

import torch

from mc2_harness.devices.device import NAN_BYTE
from mc2_harness.golden.values import Outputs
from mc2_harness.golden.views import Projection
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.tracing import traits_of
from mc2_harness.results.record import Result, Status
from mc2_harness.results.wording import name_numbers, name_ranks
from mc2_harness.verdict.call_checks import CallCheck, compare, sample_of
from mc2_harness.verdict.calls import Call, call_in_a_row, run_cascade
from mc2_harness.verdict.coverage import why_unjudged
from mc2_harness.verdict.rank_case import RankCase
from mc2_harness.verdict.wrong_outputs import as_matrix

HUGE_ELEMENTS = 1 << 31
_NOTE = "the output is huge, so it got two calls: the exact probe, and sampled columns of the case's data"


def is_huge(operator: Operator) -> bool:
    """A row that asks for more calls gets the usual verdict, whatever its size."""
    traits, asks_for_more = (
        traits_of(operator),
        operator.stress or operator.weight_same or operator.arithmetic,
    )
    is_huge_product = traits.linear_in_columns and traits.workload.output_elements > HUGE_ELEMENTS
    return is_huge_product and not (traits.is_lossy or asks_for_more)


def judge_huge(case: RankCase) -> Result:
    """The probe checks every element, and the sample checks the rounding."""
    probe = _check_probe(case)
    if case.group.anyone(probe.failed):
        if case.group.anyone(_check_probe(case, of_cascade=True).failed):
            return _unjudged("the case cannot be judged: the cascade is not exact on the probe either")
        return _failure(case, probe, "on the exact probe")
    data = _check_data(case)
    if objection := next(filter(None, case.group.share(data.cascade_objection)), None):
        return _unjudged(f"the cascade cannot serve as a benchmark: {objection}")
    if case.group.anyone(data.failed):
        return _failure(case, data, "on the case's data")
    if reason := why_unjudged(case.group, [data, probe]):
        return _unjudged(reason)
    return Result(status=Status.PASS, method="sampled", notes=[_NOTE])


def _check_probe(case: RankCase, of_cascade: bool = False) -> CallCheck:
    inputs, view = case.probe_inputs(), Projection()
    truth, upload = case.truth(inputs, view, with_noise=False, is_probe=True), case.upload(inputs)
    if of_cascade:
        call = Call(True, inputs, {name: each.data for name, each in run_cascade(case, upload).items()})
    else:
        [call] = call_in_a_row(case, [upload], _whole(truth))
    return _without_outputs(compare(case, call, view, truth, exact=True))


def _check_data(case: RankCase) -> CallCheck:
    inputs, view = case.random_inputs(), sample_of(case)
    truth, upload = case.truth(inputs, view), case.upload(inputs, NAN_BYTE)
    [call] = call_in_a_row(case, [upload], _whole(truth))
    call.is_probe, call.on_device = False, {}
    checked = compare(case, call, view, truth, exact=False)
    if case.group.anyone(checked.failed):  # the cascade's own error can only raise the limits
        call.cascade = run_cascade(case, case.upload(inputs))
        checked = compare(case, call, view, truth, exact=False)
    return _without_outputs(checked)


def _whole(truth: Outputs) -> Outputs:
    """The sizes of the kernel's outputs, of which the truth holds only a few columns."""
    return {
        name: replace(each, data=torch.empty(each.shape, dtype=each.format.stored, device="meta"))
        for name, each in truth.items()
    }


def _without_outputs(checked: CallCheck) -> CallCheck:
    return replace(checked, call=replace(checked.call, outputs={}, on_device={}, cascade=None))


def _unjudged(message: str) -> Result:
    return Result(status=Status.ERROR, message=message)


def _failure(case: RankCase, checked: CallCheck, where: str) -> Result:
    """Diagnosis would call the kernel again, and hold more outputs."""
    found = [("shape-or-dtype", text) for text in checked.malformations]
    found += [("input-modified", f"the kernel changed {what}") for what in checked.call.damage]
    for name, comparison in checked.comparisons.items():
        if comparison.wrong is not None:
            rows = as_matrix(comparison.wrong).any(1)
            place = name_numbers("row", rows.nonzero().flatten().tolist())
            found.append(("unknown" if rows.all() else "region", f"{name} is wrong in {place}"))
        elif comparison.objection:
            found.append(("unknown", f"{name}: {comparison.objection}"))
    by_rank = case.group.share(found[:1])
    wrong = [rank for rank, each in enumerate(by_rank) if each]
    [(fault, sentence)] = by_rank[wrong[0]]
    message = f"{where}, {sentence} (wrong on {name_ranks(wrong)})"
    return Result(status=Status.FAIL, fault=fault, message=message, ranks=wrong, method="sampled")
