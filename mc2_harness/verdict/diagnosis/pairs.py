"""Faults of routing, in operators that declare pairs: which token went wrong, and at which expert."""

from collections.abc import Sequence

from mc2_harness.golden.applying import is_index
from mc2_harness.verdict.call_checks import CallCheck
from mc2_harness.verdict.diagnosis import arrivals, weighted_sums
from mc2_harness.verdict.diagnosis.inquiry import Finding, Inquiry


def misrouted(first: Inquiry, call_checks: Sequence[CallCheck]) -> Finding | None:
    """Data of an earlier call may show only in a later one, so it is looked for in every call."""
    pairs = first.case.operator.pairs(first.group.rank)
    if pairs is None:
        return None
    cause = arrivals.cause if pairs.arrivals is not None else weighted_sums.cause
    if not _is_first_output(first):
        return _of_first_rank(first, _wrong_counts(first)) or first.agree(
            arrivals.value_of_another_row(first)
        )
    findings = []
    for index, checked in enumerate(call_checks):
        inquiry = Inquiry.of_first_wrong_output(first.case, checked)
        if inquiry and _is_first_output(inquiry) and not checked.call.repeats:
            findings.append(_of_first_rank(inquiry, cause(inquiry, call_checks[:index])))
    stale = (finding for finding in findings if finding and finding[0] == "stale")
    return next(stale, None) or (findings[0] if findings and all(findings) else None)


def place_of(first: Inquiry) -> str:
    """For the end of another finding: the token of the first wrong row."""
    pairs, rank = first.case.operator.pairs(first.group.rank), first.group.rank
    if pairs is None or not _is_first_output(first):
        return ""
    place = None
    if first.wrong.any():
        row = int(first.wrong.flatten(1).any(1).nonzero()[0])
        if pairs.arrivals is not None:
            source, token, expert = pairs.arrivals[row]
            place = f"token {token} of rank {source}, on its way to {arrivals.name_expert(expert)}"
        else:
            token = weighted_sums.tokens_of(first.checked.truth[first.name])[row]
            experts = first.inputs[pairs.ids][token].tolist()
            place = f"token {token} of rank {rank}, which chose the experts {experts}"
    return next((f"; the first wrong row is {each}" for each in first.group.share(place) if each), "")


def _wrong_counts(inquiry: Inquiry) -> Finding | None:
    """A vector of wide integers counts the rows of each of the rank's experts."""
    actual, expected, name = inquiry.actual, inquiry.expected, inquiry.name
    if not (is_index(inquiry.format) and expected.ndim == 1 and inquiry.wrong.any()):
        return None
    if actual.equal(expected.cumsum(0)):
        return "routing", f"{name} holds a running sum, in place of each expert's number of rows"
    if expected.equal(actual.cumsum(0)):
        return "routing", f"{name} holds each expert's number of rows, in place of their running sum"
    place = int(inquiry.wrong.nonzero()[0])
    return "isolated" if inquiry.wrong.sum() == 1 else "routing", (
        f"the rows are right, but {name} is {actual[place]:.0f} for local expert {place} "
        f"of rank {inquiry.group.rank}, expected {expected[place]:.0f}"
    )


def _is_first_output(inquiry: Inquiry) -> bool:
    return inquiry.name == next(iter(inquiry.checked.truth))


def _of_first_rank(inquiry: Inquiry, own: Finding | None) -> Finding | None:
    return next(((found[0], found[1]) for found in inquiry.group.share(own) if found), None)
