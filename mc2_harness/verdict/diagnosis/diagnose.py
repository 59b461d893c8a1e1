"""Tries the causes in turn, from the plainest to the least specific. A wrong name is worse than none."""

from collections.abc import Callable, Sequence

from mc2_harness.op_interface.case import Case
from mc2_harness.tensors.probe import Recipe
from mc2_harness.tensors.specs import Role
from mc2_harness.verdict.diagnosis import history, operands, order, patterns, precision, terms
from mc2_harness.verdict.diagnosis.inquiry import Finding, Inquiry
from mc2_harness.verdict.looks import Look

_TINY = Recipe(deviation=1, demands_precision=False, neutral=(Role.SCALE, Role.OFFSET, Role.ADDEND))
_CAUSES: Sequence[Callable[[Inquiry], Finding | None]] = (
    precision.rounded_output,
    patterns.isolated,
    operands.other_reading,
    terms.one_factor,
    terms.rank_factors,
    patterns.left_at_zero,
    order.moved_rows,
    order.moved_elements,
    operands.lost_at_an_end,
    operands.misread,
    order.exchanged_inputs,
)


def diagnose(case: Case, looks: Sequence[Look]) -> Finding:
    case.rank.phase("diagnosis")
    if finding := _plain_to_see(case, looks):
        return finding
    inquiries = (Inquiry.of_first_wrong_output(case, look) for look in _probes_first(looks))
    first = next(filter(None, inquiries))
    exact = all(look.exact for look in looks if look.call.is_probe)
    return (
        patterns.poison(first)
        or patterns.non_finite(first)
        or history.depends_on_other_calls(first, looks)
        or _on_the_plainest_data(first, looks, exact)
    )


def _probes_first(looks: Sequence[Look]) -> list[Look]:
    """On a probe every wrong element shows, however slight."""
    return sorted(looks, key=lambda look: not look.call.is_probe)


def _plain_to_see(case: Case, looks: Sequence[Look]) -> Finding | None:
    own: list[Finding] = [("shape-or-dtype", text) for look in looks for text in look.malformations]
    own += [("input-modified", f"the kernel changed {what}") for look in looks for what in look.call.damage]
    own += [
        ("aliased", f"{name} lies in memory that the next call wrote over")
        for look in looks
        for name in look.call.aliased
        if name in look.comparisons and look.comparisons[name].failed
    ]
    return next(((found[0][0], found[0][1]) for found in case.group.share(own[:1]) if found), None)


def _on_the_plainest_data(first: Inquiry, looks: Sequence[Look], exact: bool) -> Finding:
    # This probe asks for no precision, so whatever is wrong on it is something else.
    easy = Recipe(first.case.operator.probe_deviation, demands_precision=False)
    inquiry = first.probe_again(easy, exact)
    if inquiry is None:
        return (
            precision.lost_bits(first, looks)
            if first.look.call.is_probe
            else _on_data_only(first, looks, exact)
        )
    finding = next(filter(None, (cause(inquiry) for cause in _CAUSES)), None)
    # The probe's scales are powers of two, so a rank with the wrong one also looks like copies of its term.
    if finding and finding[0] != "duplicated-rank":
        return finding
    return (
        operands.needs_bias_or_scales(inquiry, easy, exact)
        or finding
        or patterns.region(inquiry)
        or precision.if_right_on_small_numbers(inquiry, looks, _TINY, exact)
        or operands.lost_in_the_middle(inquiry)
        or patterns.unknown(inquiry)
    )


def _on_data_only(inquiry: Inquiry, looks: Sequence[Look], exact: bool) -> Finding:
    """Every probe is right, so terms, order and layout are too."""
    by_scales = (operands.other_reading, terms.one_factor, terms.factor_per_line)
    causes = (patterns.isolated, *(by_scales if inquiry.has(Role.SCALE) else ()), patterns.region)
    return (
        next(filter(None, (cause(inquiry) for cause in causes)), None)
        or precision.if_right_on_small_numbers(inquiry, looks, _TINY, exact)
        or patterns.unknown(inquiry)
    )
