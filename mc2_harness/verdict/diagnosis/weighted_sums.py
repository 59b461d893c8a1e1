"""An output whose rows are weighted sums of pairs' results. A fit gives each pair's real weight."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mc2_harness.golden.values import Value
from mc2_harness.verdict.call_checks import CallCheck
from mc2_harness.verdict.calls import Call
from mc2_harness.verdict.checks import TRUNCATES
from mc2_harness.verdict.diagnosis.arrivals import name_earlier
from mc2_harness.verdict.diagnosis.inquiry import Finding, Inquiry
from mc2_harness.verdict.rank_case import RankCase
from mc2_harness.verdict.thresholds import ELEMENT_UNITS

_SEVERAL_ROWS, _MOST_ROWS = 3, 16
# A fit explains a row if it leaves this share of the error.
_UNEXPLAINED = 0.25
# Weights are equal within this share of the token's largest.
_SAME_WEIGHT = 0.02
# A result that is replaced takes the others' fit this far from their weights.
_BESIDE_A_STRANGER = 0.4
_STALE_CALLS = 2
_TOO_NARROW = "it is off by small roundings, as if weights, products or the sum were held in 16 bits"
STRANGER = "the result of another expert or token, in place of that of expert"


class _Row(NamedTuple):
    token: str
    expected: Tensor
    error: Tensor
    noise: float
    """The length of a correct kernel's error."""
    terms: Tensor
    """[pairs, columns]: the result of each pair that has one, without its weight."""
    weights: Tensor
    experts: list[int]


def tokens_of(output: Value) -> list[int]:
    return output.part.rows.tolist() if output.part else list(range(output.shape[0]))


def results_of(case: RankCase, call: Call, name: str) -> Tensor:
    """[rows, top_k, columns]: what each pair adds to the output for each unit of its weight."""
    case = case.in_round(call.routing_round)
    pairs = case.operator.pairs(case.group.rank)
    assert pairs is not None
    weights = call.inputs[pairs.weights]

    def output(chosen: Tensor) -> Tensor:
        inputs = call.inputs | {pairs.weights: chosen.expand_as(weights).to(weights.dtype)}
        return case.truth(inputs, with_noise=False)[name].data.double().flatten(1)

    rest = output(torch.zeros(1))
    return torch.stack([output(one) - rest for one in torch.eye(weights.shape[1])], 1).nan_to_num_(0, 0, 0)


def cause(inquiry: Inquiry, earlier: Sequence[CallCheck]) -> Finding | None:
    """What explains most of the first wrong rows."""
    pairs = inquiry.case.operator.pairs(inquiry.group.rank)
    if not pairs or not pairs.weights:
        return None
    results = results_of(inquiry.case, inquiry.checked.call, inquiry.name)
    old = [_parts_by_token(inquiry, each) for each in earlier[::-1][:_STALE_CALLS]]
    tokens, wrong = tokens_of(inquiry.checked.truth[inquiry.name]), inquiry.wrong.flatten(1).any(1)
    weights = inquiry.inputs[pairs.weights][tokens].double()
    if wrong.any() and _is_rounding(inquiry, results * weights[..., None]):
        objection = inquiry.checked.comparisons[inquiry.name].objection
        return (
            "low-precision",
            f"{inquiry.name}: {objection if objection and TRUNCATES in objection else _TOO_NARROW}",
        )
    actual, truth = inquiry.actual[inquiry.finite], inquiry.expected[inquiry.finite]
    is_every_row = len(wrong) >= _SEVERAL_ROWS and bool(wrong.all())
    factor = float(actual @ truth / truth.square().sum()) if is_every_row else 1
    findings: list[Finding | None] = []
    for place in wrong.nonzero().flatten()[:_MOST_ROWS].tolist():
        token, counts, expected = tokens[place], results[place].any(1), inquiry.expected[place].flatten()
        row = _Row(
            f"token {token} of rank {inquiry.group.rank}",
            expected.nan_to_num(0, 0, 0),
            (inquiry.actual[place].flatten() - expected).where(expected.isfinite(), 0),
            float(inquiry.unit[place].nan_to_num(0, 0).norm()),
            results[place][counts],
            weights[place][counts],
            inquiry.inputs[pairs.ids][token][counts].tolist(),
        )
        if not row.error.isfinite().all():
            findings.append(None)
        elif (stale := _by_old_results(row, [each.get(token) for each in old])) or not row.experts:
            findings.append(stale)
        else:
            findings.append(_by_weights(row, factor) or _by_a_stranger(row))
    explained = [finding for finding in findings if finding]
    faults = [fault for fault, _ in explained]
    is_most = 2 * len(explained) > len(findings)
    return max(explained, key=lambda finding: faults.count(finding[0])) if is_most else None


def _parts_by_token(inquiry: Inquiry, checked: CallCheck) -> dict[int, Tensor]:
    """Each pair's result in another call, and the whole row, which also holds what has no weight."""
    truth, results = checked.truth[inquiry.name], results_of(inquiry.case, checked.call, inquiry.name)
    rows = truth.data.double().flatten(1).nan_to_num(0, 0, 0)
    return dict(zip(tokens_of(truth), torch.cat([results, rows[:, None]], 1), strict=True))


def _is_rounding(inquiry: Inquiry, terms: Tensor) -> bool:
    """Whether rounding each term and each partial sum can explain every wrong element."""
    actual, expected, unit, wrong = (
        each.flatten(1) for each in (inquiry.actual, inquiry.expected, inquiry.unit, inquiry.wrong)
    )
    reach = 2 * terms.shape[1] ** 0.5 * inquiry.format.unit_roundoff * (terms.abs().sum(1) + expected.abs())
    return bool(((actual - expected).abs() <= reach + unit)[wrong].all())


def _fit(terms: Tensor, error: Tensor) -> tuple[Tensor, float]:
    """The changes of weight that come nearest to the error, and the length of what they leave."""
    changes = torch.linalg.lstsq(terms.T, error[:, None], driver="gelsd").solution[:, 0]
    return changes, float((error - changes @ terms).norm())


def _by_weights(row: _Row, factor: float) -> Finding | None:
    """`factor` fits the whole output. One factor on every pair of every token is no fault of routing."""
    changes, left = _fit(row.terms, row.error)
    had, tolerance = row.weights + changes, _SAME_WEIGHT * float(row.weights.abs().max())
    is_one_factor = bool(((had - factor * row.weights).abs() <= tolerance).all())
    k = int(changes.abs().argmax())
    if left > _UNEXPLAINED * row.error.norm() or is_one_factor or abs(changes[k]) <= tolerance:
        return None
    less, more = int(changes.argmin()), int(changes.argmax())
    if max(abs(had[less]), abs(changes[more] - row.weights[less])) <= tolerance:
        return "routing", f"{row.token} got {STRANGER} {row.experts[less]}"
    pair, weight = f"the result of expert {row.experts[k]} for {row.token}", float(row.weights[k])
    # With a small weight, another pair's may be as near as 0 or twice its own.
    meanings: list[tuple[float, Finding]] = [
        (0, ("routing", f"a pair is lost: {pair} is missing from the sum")),
        (2 * weight, ("routing", f"a pair is doubled: {pair} is counted twice")),
        *(
            (
                float(other),
                ("scale", f"{pair} has the weight of expert {expert}, {other:.3g}, in place of {weight:.3g}"),
            )
            for other, expert in zip(row.weights, row.experts, strict=True)
            if expert != row.experts[k]
        ),
    ]
    value, finding = min(meanings, key=lambda meaning: abs(meaning[0] - float(had[k])))
    if abs(value - had[k]) <= tolerance + _SAME_WEIGHT * abs(value):
        return finding
    return "scale", f"{pair} has the weight {had[k]:.3g}, in place of {weight:.3g}"


def _by_old_results(row: _Row, old: Sequence[Tensor | None]) -> Finding | None:
    parts = torch.cat([row.terms, row.expected[None]])
    unexplained = _fit(parts, row.error)[1]
    if unexplained <= ELEMENT_UNITS * row.noise:
        return None
    for calls_ago, old_parts in enumerate(old, 1):
        if (
            old_parts is not None
            and _fit(torch.cat([parts, old_parts]), row.error)[1] < _UNEXPLAINED * unexplained
        ):
            return "stale", f"{row.token} got a result from {name_earlier(calls_ago)}"
    return None


def _by_a_stranger(row: _Row) -> Finding | None:
    """Some pairs or shared experts keep their share, and something as large replaces the other pairs."""
    parts = row.terms * row.weights[:, None]
    unweighted = row.expected - parts.sum(0)
    parts = torch.cat([parts, unweighted[None]]) if unweighted.norm() > ELEMENT_UNITS * row.noise else parts
    changes, left = _fit(parts, row.error)
    is_gone, stays = ((changes - change).abs() < _BESIDE_A_STRANGER for change in (-1, 0))
    sizes = (parts.norm(dim=1) * is_gone)[: len(row.experts)]
    if not (sizes.any() and stays.any() and 0.5 < left / sizes.norm() < 1.5):
        return None
    expert = row.experts[int(sizes.argmax())]
    return "routing", f"{row.token} got {STRANGER} {expert}"
