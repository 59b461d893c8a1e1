"""Faults that count a rank's term or addend the wrong number of times, found by fitting the output."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mc2_harness.results.wording import name_ranks
from mc2_harness.tensors.alterations import TERMS, altered, zeroed
from mc2_harness.verdict.diagnosis.inquiry import ENOUGH_ELEMENTS, Finding, Hypothesis, Inquiry
from mc2_harness.verdict.diagnosis.patterns import describe
from mc2_harness.verdict.thresholds import ELEMENT_UNITS
from mc2_harness.verdict.wrong_outputs import as_matrix

_ELEMENTS_PER_FACTOR = 3


def one_factor(inquiry: Inquiry) -> Finding | None:
    factors = _fit(inquiry, [inquiry.expected], inquiry.finite)
    if not factors or not factors[0]:
        return inquiry.agree(None)
    is_mean = inquiry.group.size > 1 and abs(factors[0] * inquiry.group.size - 1) < 0.01
    hint = ", as if the ranks were averaged" if is_mean else ""
    return inquiry.agree(("scale", f"{inquiry.name} is {factors[0]:.4g} times the truth{hint}"))


def factor_per_line(inquiry: Inquiry) -> Finding | None:
    """A scale of a column or a row that is wrong in a way that the probe's 1 and 2 do not show."""
    actual, expected = (
        as_matrix(each.where(inquiry.finite, 0)) for each in (inquiry.actual, inquiry.expected)
    )
    for axis, line in enumerate(("column", "row")):
        factors = (actual * expected).sum(axis, keepdim=True) / expected.square().sum(axis, keepdim=True)
        factors = factors.nan_to_num(1).expand_as(expected).reshape(inquiry.actual.shape)
        fitted, tolerance = (
            inquiry.expected * factors,
            ELEMENT_UNITS * inquiry.unit * factors.abs().clamp(min=1),
        )
        if actual.shape[axis] >= ENOUGH_ELEMENTS and inquiry.explains(fitted, tolerance, inquiry.finite):
            return inquiry.agree(("scale", f"each {line} of {inquiry.name} is wrong only by a factor"))
    return inquiry.agree(None)


def rank_factors(inquiry: Inquiry) -> Finding | None:
    if inquiry.checked.truth[inquiry.name].shares_noise:
        # Where an output depends on one rank's rows alone, any zeros in it would look like that rank's loss.
        is_partly_blank = (
            inquiry.is_wrong and not inquiry.actual[inquiry.wrong].any() and inquiry.actual.any()
        )
        return (
            None
            if inquiry.group.anyone(bool(is_partly_blank))
            else inquiry.first_reproducing(_miscounts(inquiry))
        )
    basis = [*inquiry.rank_terms, *inquiry.rank_addends]
    if factors := _fit(inquiry, basis, inquiry.finite):
        return inquiry.agree(_name(inquiry, factors, inquiry.name))
    factors = _fit(inquiry, basis, inquiry.wrong & inquiry.finite)
    finding = _name(inquiry, factors, describe(inquiry)) if factors else None
    # A factor on part of the output, or nothing there at all, is better told as a region.
    counts = set(factors or ()) - {None}
    is_telling = (
        finding and finding[0] != "scale" and len(counts) > 1 and counts <= {0, 1, 2, inquiry.group.size}
    )
    return inquiry.agree(finding if is_telling else None)


def _miscounts(inquiry: Inquiry) -> Iterator[Hypothesis]:
    """After a step that is not linear, the terms cannot be fitted. So each mistake is tried."""
    specs, inputs = inquiry.specs, inquiry.inputs
    without = zeroed(specs, inputs, TERMS)
    twice = altered(specs, inputs, TERMS, lambda values, spec: spec.format.round(2 * values.float()))
    for rank in range(inquiry.group.size):
        is_own, equals = rank == inquiry.group.rank, f"{inquiry.name} equals the result"
        yield ("missing-rank", f"{equals} without rank {rank}"), without if is_own else inputs
        yield ("duplicated-rank", f"{equals} with rank {rank} counted twice"), twice if is_own else inputs


def _fit(inquiry: Inquiry, basis: Sequence[Tensor], where: Tensor) -> list[float | None] | None:
    """The factors of a mix that reproduces the output; None for a term that is zero there."""
    columns = torch.stack([term[where] for term in basis], dim=1)
    present = columns.any(0)
    if (
        not present.any()
        or len(columns) < _ELEMENTS_PER_FACTOR * int(present.sum())
        or not columns.isfinite().all()
    ):
        return None
    fitted = torch.zeros(len(basis), dtype=torch.float64)
    fitted[present] = torch.linalg.lstsq(columns[:, present], inquiry.actual[where][:, None]).solution[:, 0]
    for factors in (fitted.round(), fitted):
        terms = torch.stack(list(basis), dim=-1) * factors
        rounding = inquiry.format.unit_roundoff * len(basis) ** 0.5 * terms.abs().sum(-1)
        if inquiry.explains(terms.sum(-1), ELEMENT_UNITS * inquiry.unit + rounding, where):
            return [
                round(factor, 4) if used else None
                for factor, used in zip(factors.tolist(), present, strict=True)
            ]
    return None


def _name(inquiry: Inquiry, factors: Sequence[float | None], subject: str) -> Finding | None:
    size = inquiry.group.size
    terms, addends = (
        {rank: factor for rank, factor in enumerate(part) if factor is not None}
        for part in (factors[:size], factors[size:])
    )
    odd = {rank: factor for rank, factor in terms.items() if abs(factor - 1) > 0.003}
    if not odd:
        return ("bias", f"in {subject}, {_addend_counts(inquiry.addends, addends)}") if addends else None
    if not any(terms.values()):
        return None
    missing = [rank for rank, factor in odd.items() if abs(factor) < 0.01]
    repeated = [rank for rank, factor in odd.items() if factor >= 2 and factor.is_integer()]
    if len(missing) == len(odd):
        return "missing-rank", f"{subject} equals the result without {name_ranks(missing)}"
    if len(missing) + len(repeated) == len(odd) and len(repeated) < len(terms):
        instead = f", and not {name_ranks(missing)}" if missing else ""
        return (
            "duplicated-rank",
            f"{subject} holds {odd[repeated[0]]:g} copies of {name_ranks(repeated)}{instead}",
        )
    return (
        "scale",
        f"in {subject}, the term of {name_ranks(odd)} has a factor of {next(iter(odd.values())):.4g}",
    )


def _addend_counts(names: str, addends: dict[int, float]) -> str:
    missing = [rank for rank, factor in addends.items() if abs(factor) < 0.05]
    if missing:
        return f"the {names} of {name_ranks(missing)} is not added"
    rank, factor = max(addends.items(), key=lambda each: abs(each[1] - 1))
    return f"the {names} of rank {rank} is added {factor:.3g} times"
