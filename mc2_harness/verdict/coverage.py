"""A case passes only if something of each output was checked in some call."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mc2_harness.devices.communicators import Group
from mc2_harness.verdict.call_checks import CallCheck
from mc2_harness.verdict.rank_case import RankCase
from mc2_harness.verdict.thresholds import UNCHECKED_ERROR


class _Coverage(NamedTuple):
    """Of one output on one rank."""

    has_defined_elements: bool
    has_undefined_rows: bool
    is_checked: bool


def is_partly_unjudged(call_checks: Sequence[CallCheck]) -> bool:
    """On this rank. Another rank may still have checked that output."""
    return _reason([_coverages(call_checks)]) is not None


def why_unjudged(group: Group, call_checks: Sequence[CallCheck]) -> str | None:
    by_rank = group.share(_coverages(call_checks))
    return _reason([{name: _Coverage(*each) for name, each in own.items()} for own in by_rank])


def gaps(case: RankCase, checked: CallCheck) -> Iterator[str]:
    """Notes on what the golden leaves out."""
    for name in sorted(case.traits.unread_inputs):
        yield f"the golden does not use the input {name}, so a kernel that ignores it passes"
    for name, truth in checked.truth.items():
        if truth.part and 2 * len(truth.part.rows) < truth.part.capacity:
            share = f"{len(truth.part.rows)} of the {truth.part.capacity} rows"
            yield f"only {share} of {name} are defined and checked"


def _coverages(call_checks: Sequence[CallCheck]) -> dict[str, _Coverage]:
    coverages = {}
    for name, truth in call_checks[0].truth.items():
        comparisons = [checked.comparisons[name] for checked in call_checks if name in checked.comparisons]
        # A saved result has one call, and its NaN and infinities are all that can be asked of it.
        is_all_nan = len(call_checks) == 1 and not truth.data.double().isfinite().any()
        is_checked = is_all_nan or any(each.unchecked < each.expected.numel() for each in comparisons)
        coverages[name] = _Coverage(
            truth.data.numel() > 0, bool(truth.part and truth.part.capacity), is_checked
        )
    return coverages


def _reason(by_rank: Sequence[dict[str, _Coverage]]) -> str | None:
    outputs = {
        name: _Coverage(*map(any, zip(*(own[name] for own in by_rank), strict=True))) for name in by_rank[0]
    }
    for name in (name for name, each in outputs.items() if each.has_defined_elements and not each.is_checked):
        return (
            f"{name} cannot be judged: in every call, each of its elements is NaN or inf, "
            f"or has so much rounding noise that a {UNCHECKED_ERROR:.0%} error would pass"
        )
    whole = _Coverage(*map(any, zip(*outputs.values(), strict=True)))
    if whole.has_undefined_rows and not whole.has_defined_elements:
        return "the case cannot be judged: no row of any output is defined"
    return None
