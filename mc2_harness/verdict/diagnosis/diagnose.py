"""Tries the causes in turn, from the most specific to the least. A wrong name is worse than none."""

from collections.abc import Callable, Sequence

from mc2_harness.tensors.probe import Recipe
from mc2_harness.tensors.specs import Role
from mc2_harness.verdict.call_checks import CallCheck
from mc2_harness.verdict.diagnosis import (
    input_values,
    old_routing,
    operands,
    order,
    other_calls,
    pairs,
    patterns,
    precision,
    terms,
)
from mc2_harness.verdict.diagnosis.inquiry import Finding, Inquiry
from mc2_harness.verdict.diagnosis.weighted_sums import STRANGER
from mc2_harness.verdict.rank_case import RankCase

_TINY = Recipe(deviation=1, demands_precision=False, neutral=(Role.SCALE, Role.OFFSET, Role.ADDEND))
# Its sums do not saturate a softmax, and its rows still differ from each other.
_UNSATURATED_DEVIATION = 5
_CAUSES: Sequence[Callable[[Inquiry], Finding | None]] = (
    patterns.non_finite,
    precision.rounded_output,
    patterns.isolated,
    operands.other_reading,
    terms.one_factor,
    terms.rank_factors,
    patterns.left_at_zero,
    operands.lost_altogether,
    order.moved_rows,
    order.moved_elements,
    operands.lost_at_an_end,
    operands.misread,
    order.exchanged_inputs,
)


def diagnose(case: RankCase, call_checks: Sequence[CallCheck]) -> Finding:
    case.rank.phase("diagnosis")
    if finding := _plain_to_see(case, call_checks):
        return finding
    found = (Inquiry.of_first_wrong_output(case, checked) for checked in _probes_first(call_checks))
    inquiries = filter(None, found)
    first = next(inquiries)
    exact = all(checked.exact for checked in call_checks if checked.call.is_probe)
    if finding := (
        other_calls.depends_on_storage_offset(first, inquiries)
        or old_routing.reproduced(first, call_checks)
        or pairs.misrouted(first, call_checks)
    ):
        return (_source_of_stranger(first, call_checks) if STRANGER in finding[1] else None) or finding
    fault, sentence = (
        patterns.poison(first)
        or other_calls.depends_on_foreign_memory(first)
        or other_calls.depends_on_refilling(first, call_checks)
        or _by_value(first, call_checks)
        or (None if _may_overflow(first) else patterns.non_finite(first))
        or other_calls.depends_on_other_calls(first, call_checks)
        or old_routing.only_first_routing_works(first, call_checks)
        or _on_the_plainest_data(first, call_checks, exact)
    )
    return fault, sentence + pairs.place_of(first)


def _source_of_stranger(first: Inquiry, call_checks: Sequence[CallCheck]) -> Finding | None:
    """A foreign result in a token's sum may come from another call, or from another expert's weight."""
    finding = other_calls.depends_on_other_calls(first, call_checks)
    return finding if finding and finding[0] == "stale" else operands.misread(first)


def _probes_first(call_checks: Sequence[CallCheck]) -> list[CallCheck]:
    """On a probe every wrong element shows, however slight."""
    return sorted(call_checks, key=lambda checked: not checked.call.is_probe)


def _plain_to_see(case: RankCase, call_checks: Sequence[CallCheck]) -> Finding | None:
    own: list[Finding] = [
        ("shape-or-dtype", text) for checked in call_checks for text in checked.malformations
    ]
    own += [
        ("input-modified", f"the kernel changed {what}")
        for checked in call_checks
        for what in checked.call.damage
    ]
    own += [
        ("aliased", f"{name} lies in memory that the next call wrote over")
        for checked in call_checks
        for name in checked.call.aliased
        if name in checked.comparisons and checked.comparisons[name].failed
    ]
    own += [
        ("aliased", f"the kernel wrote over the output {what}, which its caller still holds")
        for checked in call_checks
        for what in checked.call.overwritten
    ]
    return next(((found[0][0], found[0][1]) for found in case.group.share(own[:1]) if found), None)


def _may_overflow(first: Inquiry) -> bool:
    """In any kernel that separates the probe's large pairs, a later step may overflow on them."""
    traits = first.case.traits
    has_large_pairs = first.checked.call.is_probe or bool(first.checked.call.repeats)
    return has_large_pairs and (traits.applies or traits.chains_products)


def _by_value(first: Inquiry, call_checks: Sequence[CallCheck]) -> Finding | None:
    """Where the probes are right, the values of the case's data may be the cause."""
    if first.checked.call.is_probe:
        return None
    return input_values.special_values(first, call_checks) or input_values.magnitudes(first, call_checks)


def _on_the_plainest_data(first: Inquiry, call_checks: Sequence[CallCheck], exact: bool) -> Finding:
    # This probe asks for no precision, so whatever is wrong on it is something else.
    deviation = _UNSATURATED_DEVIATION if first.case.traits.applies else first.case.probe_deviation
    easy = Recipe(deviation, demands_precision=False)
    inquiry = first.probe_again(easy, exact)
    if inquiry is None:
        return (
            precision.lost_bits(first, call_checks)
            if first.checked.call.is_probe
            else _on_data_only(first, call_checks, exact)
        )
    finding = next(filter(None, (cause(inquiry) for cause in _CAUSES)), None)
    # The probe's scales are powers of two, so a rank with the wrong one also looks like copies of its term.
    if finding and finding[0] != "duplicated-rank":
        return finding
    if misplaced := order.output_of_another_rank(inquiry):
        if operands.needs_bias_or_scales(inquiry, easy, exact):  # the ranks' outputs differ only by these
            return "unknown", f"{misplaced[1]}: it has that rank's output, or that rank's bias or scales"
        return misplaced
    return (
        input_values.special_values(first, call_checks)
        or operands.needs_bias_or_scales(inquiry, easy, exact)
        or finding
        or patterns.region(inquiry)
        or precision.if_right_on_small_numbers(inquiry, call_checks, _TINY, exact)
        or operands.lost_in_the_middle(inquiry)
        or patterns.unknown(inquiry)
    )


def _on_data_only(inquiry: Inquiry, call_checks: Sequence[CallCheck], exact: bool) -> Finding:
    """Every probe is right, so terms, order and layout are too."""
    by_scales = (operands.other_reading, terms.one_factor, terms.factor_per_line)
    causes = (patterns.isolated, *(by_scales if inquiry.has(Role.SCALE) else ()), patterns.region)
    return (
        next(filter(None, (cause(inquiry) for cause in causes)), None)
        or precision.if_right_on_small_numbers(inquiry, call_checks, _TINY, exact)
        or patterns.unknown(inquiry)
    )
