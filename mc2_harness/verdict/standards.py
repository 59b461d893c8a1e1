"""The published precision standards that teams sign off against. `thresholds.STANDARDS` names them."""

from typing import NamedTuple

import torch
from torch import Tensor

from mc2_harness.verdict import thresholds
from mc2_harness.verdict.thresholds import BY_DTYPE, RATIOS, TWO_WAY

RELATIVE_MEASURES = (
    "largest relative error",
    "mean relative error",
    "RMS error",
    "count of wrong small values",
)
_ABSOLUTE_MEASURES = ("largest error", "mean error", "RMS error", "count of wrong small values")


class Ratio(NamedTuple):
    """One measure of error, for the kernel and for the cascade."""

    measure: str
    actual: float
    cascade: float
    limit: float

    @property
    def value(self) -> float:
        if self.cascade:
            return self.actual / self.cascade
        return thresholds.PRECISION_2_RATIO_TO_ZERO if self.actual else 1.0


class _Values(NamedTuple):
    """Flat float64 copies of three tensors, and the dtype that the first two had."""

    actual: Tensor
    cascade: Tensor
    truth: Tensor
    dtype: torch.dtype

    def where(self, kept: Tensor) -> "_Values":
        return _Values(self.actual[kept], self.cascade[kept], self.truth[kept], self.dtype)

    def rounded_truth(self) -> Tensor:
        return self.truth.to(self.dtype).double()

    def errors(self) -> tuple[Tensor, Tensor]:
        return (self.actual - self.truth).abs(), (self.cascade - self.truth).abs()


def objection(
    standard: str, *, actual: Tensor, cascade: Tensor, truth: Tensor, established_rule: str, copied: bool
) -> str | None:
    """Why `actual` does not meet the standard, in one sentence, or None if it does.

    The tensors are on the host and have one shape. `actual` and `cascade` have the output dtype and `truth`
    is float64, unless the output is only `copied`: then all three have one dtype, which may be any.
    """
    if not actual.numel():
        return None
    if copied or not actual.is_floating_point():
        return _inexact(actual, truth.to(actual.dtype))
    values = _flatten(actual, cascade, truth)
    if standard == "ecosystem":
        return _mixed_tolerance(values)
    if standard == "established" and established_rule in TWO_WAY:
        return _two_way(values, established_rule)
    if standard == "established":
        largest = torch.finfo(values.dtype).max
        actual, cascade, truth = (each.clamp(-largest, largest) for each in values[:3])
        values = _Values(actual, cascade, truth, values.dtype)
    finite = _finite_part(values)
    if complaint := _wrong_non_finite(values, finite):
        return complaint
    if standard == "established":
        return _excess(_three_way_ratios(finite, established_rule))
    if standard == "precision-2.0":
        return _unusable_cascade(finite) or _excess(_precision_2_ratios(finite))
    return _excess(_level_ratios(finite, standard))


def ratios_of(
    standard: str, *, actual: Tensor, cascade: Tensor, truth: Tensor, established_rule: str
) -> list[Ratio]:
    """The figures by which a standard judges a computed output. Empty if it has absolute limits."""
    if standard == "ecosystem" or (standard == "established" and established_rule in TWO_WAY):
        return []
    finite = _finite_part(_flatten(actual, cascade, truth))
    if standard == "established":
        return _three_way_ratios(finite, established_rule)
    return _precision_2_ratios(finite) if standard == "precision-2.0" else _level_ratios(finite, standard)


def precision_2_ratios(*, actual: Tensor, cascade: Tensor, truth: Tensor) -> list[Ratio]:
    """The four figures by which precision-2.0 judges."""
    return _precision_2_ratios(_finite_part(_flatten(actual, cascade, truth)))


def are_unrelated(cascade: Tensor, truth: Tensor) -> bool:
    """Whether they differ by more than rounding explains, so that any kernel would pass a ratio."""
    values = _finite_part(_flatten(cascade, cascade, truth))
    # Saturation is no sign of other inputs, and nor is underflow.
    values = values.where(values.cascade.abs() < torch.finfo(cascade.dtype).max)
    rounded = values.rounded_truth()
    spread = _rms(rounded - _mean(rounded))
    allowed = thresholds.UNRELATED_SHARE_OF_SPREAD * spread + thresholds.UNRELATED_SHARE_OF_SIZE * _rms(
        rounded
    )
    return _rms(values.cascade - rounded) > allowed


def _flatten(actual: Tensor, cascade: Tensor, truth: Tensor) -> _Values:
    return _Values(
        actual.double().flatten(), cascade.double().flatten(), truth.double().flatten(), actual.dtype
    )


def _inexact(actual: Tensor, truth: Tensor) -> str | None:
    got, wanted = (each.flatten().contiguous().view(torch.uint8) for each in (actual, truth))
    wrong = int((got != wanted).view(actual.numel(), -1).any(1).sum())
    return f"{wrong} of {actual.numel()} elements are not bit-identical to the golden" if wrong else None


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _finite_part(values: _Values) -> _Values:
    """The elements that can be measured. A cascade that alone is not finite earns the kernel no slack."""
    rounded = values.rounded_truth()
    repaired = values._replace(cascade=values.cascade.where(values.cascade.isfinite(), rounded))
    return repaired.where(values.actual.isfinite() & rounded.isfinite())


def _wrong_non_finite(values: _Values, finite: _Values) -> str | None:
    rounded = values.rounded_truth()
    unmeasured = ~(values.actual.isfinite() & rounded.isfinite())
    wrong = int((unmeasured & ~_same(values.actual, values.cascade) & ~_same(values.actual, rounded)).sum())
    if wrong:
        return f"{wrong} elements agree with neither the golden nor the cascade on NaN and infinity"
    if not finite.truth.numel() and rounded.isfinite().any():
        return "neither the output nor the cascade is finite anywhere that the golden is"
    return None


def _excess(ratios: list[Ratio]) -> str | None:
    for ratio in ratios:
        if ratio.actual > ratio.limit * ratio.cascade:
            return (
                f"the {ratio.measure} is {ratio.actual:.3g}, "
                f"more than {ratio.limit:g} times the cascade's {ratio.cascade:.3g}"
            )
    return None


def _largest(errors: Tensor) -> float:
    return float(errors.max()) if errors.numel() else 0.0


def _mean(values: Tensor) -> float:
    return float(values.sum()) / max(values.numel(), 1)


def _rms(errors: Tensor) -> float:
    return float(_mean(errors.square()) ** 0.5)


def _three_way_ratios(values: _Values, rule: str) -> list[Ratio]:
    limits = BY_DTYPE[str(torch.float32 if rule == "A-fp32" else values.dtype)]
    small = values.truth.abs() < limits.small
    actual, cascade = (
        (
            _largest(error[~small]),
            _mean(error[~small]),
            _rms(error),
            int((error[small] > limits.small_error).sum()),
        )
        for error in values.errors()
    )
    ratios = list(map(Ratio, _ABSOLUTE_MEASURES, actual, cascade, RATIOS["established"]))
    if rule == "A'":
        counts_small_values = cascade[-1] >= thresholds.RULE_A_PRIME_LEAST_CASCADE_COUNT
    else:
        counts_small_values = int(small.sum()) >= thresholds.RULE_A_LEAST_SMALL_ELEMENTS
    return ratios if counts_small_values else ratios[:-1]


def _relative_measures(
    values: _Values, small: Tensor, small_error: float, epsilon: float
) -> list[list[float]]:
    """The four `RELATIVE_MEASURES`, of the kernel and of the cascade."""
    measures = []
    for error in values.errors():
        relative = error[~small] / (values.truth[~small].abs() + epsilon)
        wrong_small = int((error[small] > small_error).sum())
        measures.append([_largest(relative), _mean(relative), _rms(error[~small]), wrong_small])
    return measures


def _precision_2_ratios(values: _Values) -> list[Ratio]:
    limits = BY_DTYPE[str(values.dtype)]
    small = values.truth.abs() <= limits.small
    actual, cascade = _relative_measures(values, small, limits.small_error, thresholds.PRECISION_2_EPSILON)
    return list(map(Ratio, RELATIVE_MEASURES, actual, cascade, RATIOS["precision-2.0"]))


def _unusable_cascade(values: _Values) -> str | None:
    limits = BY_DTYPE[str(values.dtype)]
    error = values.errors()[1]
    wrong = _mean(error / (values.truth.abs() + thresholds.PRECISION_2_EPSILON) >= limits.cascade_error)
    if wrong > thresholds.PRECISION_2_UNUSABLE_WRONG_SHARE:
        return f"the cascade is unusable: {wrong:.1%} of its relative errors reach {limits.cascade_error:g}"
    small = values.truth.abs() <= limits.small
    wrong = _mean(error[small] > limits.small_error)
    if (
        _mean(small) > thresholds.PRECISION_2_UNUSABLE_SMALL_SHARE
        and wrong > thresholds.PRECISION_2_UNUSABLE_WRONG_SHARE
    ):
        return (
            f"the cascade is unusable: {_mean(small):.1%} of the values are small, "
            f"and {wrong:.1%} of those are wrong"
        )
    return None


def _level_ratios(values: _Values, level: str) -> list[Ratio]:
    limits = BY_DTYPE[str(values.dtype)]
    small = values.truth.abs() < limits.level_small
    actual, cascade = _relative_measures(values, small, limits.level_small_error, thresholds.LEVEL_EPSILON)
    floors = (limits.level_small, limits.level_small, limits.level_small, 1)
    return list(map(Ratio, RELATIVE_MEASURES, actual, map(max, cascade, floors), RATIOS[level]))


def _two_way(values: _Values, rule: str) -> str | None:
    limits, infinity = TWO_WAY[rule], thresholds.TWO_WAY_INFINITY
    name, other = ("cascade", values.cascade) if rule == "B-cascade" else ("golden", values.rounded_truth())
    if lone := int((values.actual.isnan() != other.isnan()).sum()):
        return f"{lone} elements are NaN in only one of the output and the {name}"
    if other.isnan().all() and not values.truth.isnan().all():
        return "the output and the cascade are NaN everywhere, and the golden is not"
    x, y = (each.nan_to_num(0.0, infinity, -infinity) for each in (values.actual, other))
    distance = (x - y).abs()
    magnitude = x.abs().maximum(y.abs()).clamp(min=thresholds.TWO_WAY_LEAST_MAGNITUDE / limits.error)
    error = distance.where(distance < limits.error, distance / (magnitude + thresholds.TWO_WAY_EPSILON))
    bad = error[error > limits.error]
    if bad.numel() > limits.bad_share * error.numel() or _largest(bad) > limits.worst:
        return (
            f"{bad.numel()} of {error.numel()} elements differ from the {name} "
            f"by more than {limits.error:g}, the worst by {_largest(bad):.3g}"
        )
    return None


def _mixed_tolerance(values: _Values) -> str | None:
    limits, rounded = BY_DTYPE[str(values.dtype)], values.rounded_truth()
    measured = values.actual.isfinite() & rounded.isfinite()
    if wrong := int((~measured & ~_same(values.actual, rounded)).sum()):
        return f"{wrong} elements do not agree with the golden on NaN and infinity"
    error = values.errors()[0].where(measured, 0.0)
    matching = _mean(~measured | (error <= limits.atol + limits.rtol * values.truth.abs()))
    if matching < thresholds.ECOSYSTEM_MATCHING_SHARE:
        return (
            f"{matching:.2%} of the elements are within atol {limits.atol:.3g} and rtol {limits.rtol:.3g}, "
            f"and {thresholds.ECOSYSTEM_MATCHING_SHARE:.0%} must be"
        )
    if _largest(error) > limits.cap:
        return f"the largest error is {_largest(error):.3g}, above the cap of {limits.cap:g}"
    return None
