"""Kernels that keep the ids, weights, masks or counts of an earlier call."""

from collections.abc import Iterator, Sequence
from itertools import chain

from mc2_harness.golden.values import Value
from mc2_harness.tensors.random_inputs import given_values
from mc2_harness.tensors.specs import Role
from mc2_harness.verdict.call_checks import CallCheck, check_call
from mc2_harness.verdict.calls import call_in_a_row
from mc2_harness.verdict.diagnosis.inquiry import Finding, Inquiry
from mc2_harness.verdict.rank_case import RankCase

# Counts with so few distinct values can be equal by chance.
_BY_CHANCE = 2


def reproduced(inquiry: Inquiry, call_checks: Sequence[CallCheck]) -> Finding | None:
    """Whether the output is right for this call's data, with some of the routing of another call."""
    if inquiry.group.anyone(call_checks[0].failed):  # the first call has no earlier one in its case
        return None
    for what, truth in _truths(inquiry):
        finding: Finding = "stale", f"{inquiry.name} follows the {what} of an earlier call"
        is_explained = _is_copy_of(inquiry, truth) or inquiry.is_reproduced_by(truth)
        if agreed := inquiry.agree(finding if is_explained else None):
            return agreed
    return None


def _is_copy_of(inquiry: Inquiry, truth: Value) -> bool:
    """Counts are too few for a fit, and another routing brings another number of rows."""
    rows = min(len(truth.data), len(inquiry.actual))
    old, actual = truth.data[:rows].double().nan_to_num(), inquiry.actual[:rows].nan_to_num()
    values = set(chain(*inquiry.group.share(actual.unique()[: _BY_CHANCE + 1].tolist())))
    is_telling = (actual.ndim > 1 and rows > 0) or len(values) > _BY_CHANCE
    return is_telling and truth.is_copy and old.equal(actual)


def _truths(inquiry: Inquiry) -> Iterator[tuple[str, Value]]:
    case, view = inquiry.case, inquiry.checked.view
    pairs = case.operator.pairs(inquiry.group.rank)
    for step in range(1, case.rounds):
        other = case.in_round(case.operator.routing_round - step)
        if not other.has_shapes_of(case):
            continue
        given = {name: given_values(spec) for name, spec in other.specs.items() if spec.role is Role.INDEX}
        yield "ids or counts", other.truth(inquiry.inputs | given, view)[inquiry.name]
        if pairs and pairs.weights in given:
            mixed = inquiry.inputs | {pairs.weights: given[pairs.weights]}
            yield pairs.weights, case.truth(mixed, view)[inquiry.name]


def only_first_routing_works(first: Inquiry, call_checks: Sequence[CallCheck]) -> Finding | None:
    """For a kernel whose old routing cannot be reproduced, as when another kernel comes after it."""
    failed = [(each.call.routing_round, first.group.anyone(each.failed)) for each in call_checks]
    if first.case.rounds == 1 or any(is_wrong != bool(number) for number, is_wrong in failed):
        return None
    case = first.case.in_round(0)
    if not _is_right_on_a_probe(case, call_checks[0], first):
        return None
    return "stale", (
        f"{first.name} is right under the routing of the first call, on any data, and wrong under each later "
        "one: the kernel may keep the ids, weights or mask of its first call"
    )


def _is_right_on_a_probe(case: RankCase, of_first_call: CallCheck, failed: Inquiry) -> bool:
    """The later calls are probes, so their data could be the cause too."""
    assert of_first_call.call.cascade is not None
    [call] = call_in_a_row(case, [case.upload(case.probe_inputs())], of_first_call.call.cascade)
    return not case.group.anyone(check_call(case, call, failed.checked.view, failed.checked.exact).failed)
