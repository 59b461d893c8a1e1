"""Compares one output on one rank with its truth."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mc2_harness.golden.noise import Noise, rounding_variance
from mc2_harness.golden.values import Value
from mc2_harness.tensors.alterations import narrowed
from mc2_harness.tensors.formats import BF16, FP16, FP32, INT8
from mc2_harness.verdict import thresholds
from mc2_harness.verdict.uploads import as_bytes, same_bytes

TRUNCATES = "as if it truncated where it should round"


@dataclass(frozen=True)
class Comparison:
    actual: Tensor
    expected: Tensor
    wrong: Tensor | None = None
    """Which elements are; None when none is."""
    unit: Tensor | None = None
    """Each element's noise unit; None where the result must be exact."""
    objection: str | None = None
    """What is wrong on the whole."""
    unchecked: int = 0
    """How many elements say nothing of the arithmetic: NaN or infinite as expected, or too noisy."""
    cascade_objection: str | None = None
    worst_units: float = 0.0
    rms_units: float = 0.0

    @property
    def failed(self) -> bool:
        return self.wrong is not None or self.objection is not None


def malformation(name: str, actual: Tensor | None, truth: Value) -> str | None:
    """What is wrong with an output's shape or dtype."""
    if actual is None:
        return f"{name} is not a tensor"
    *leading, last = truth.shape
    shape = [*leading, (last + 1) // 2 if truth.format.bits == 4 else last]
    if list(actual.shape) != shape:
        return f"{name} has shape {list(actual.shape)}, expected {shape}"
    if actual.dtype != truth.format.stored:
        return f"{name} is {actual.dtype}, expected {truth.format.stored}".replace("torch.", "")
    return None


def decoded(output: Tensor, truth: Value) -> Tensor:
    """The values of an output, also in a format that torch holds only as bytes."""
    return output if truth.format.code is None else truth.format.decode(output.contiguous())


def compare_bits(actual: Tensor, truth: Value, cascade: Tensor | None) -> Comparison:
    stored = truth.format.encode(truth.data.contiguous())
    unusable = None if cascade is None or same_bytes(cascade, stored) else "its copy of the data differs"
    if same_bytes(actual, stored):
        return Comparison(truth.data, truth.data, cascade_objection=unusable)
    got, expected = truth.format.decode(actual.contiguous()), truth.format.decode(stored)
    differs = (as_bytes(got) != as_bytes(expected)).view(*got.shape, -1).any(-1)
    return Comparison(got, expected, differs, cascade_objection=unusable)


def compare_exactly(actual: Tensor, truth: Value) -> Comparison:
    unit = Noise(*truth.layers).unit if truth.layers else None
    return Comparison(actual, truth.data, _if_any(actual != truth.data), unit)


def compare_within_noise(
    actual: Tensor,
    truth: Value,
    cascade: Tensor | None,
    saturates: bool,
    on_the_whole: bool,
    is_probe: bool = False,
) -> Comparison:
    unit = Noise(*truth.layers).unit
    errors, excused = errors_in_units(actual, truth, unit, saturates)
    cascade_errors = (
        torch.zeros(1) if cascade is None else errors_in_units(cascade, truth, unit, saturates)[0]
    )
    cascade_worst = float(cascade_errors.abs().max()) if cascade_errors.numel() else 0.0
    if cascade_worst > thresholds.UNUSABLE_CASCADE_UNITS:
        return Comparison(actual, truth.data, cascade_objection=f"it is {cascade_worst:.3g} noise units off")
    limit = max(thresholds.ELEMENT_UNITS, thresholds.TIMES_THE_CASCADE * cascade_worst)
    if not errors.numel():
        return Comparison(actual, truth.data, None, unit)
    objection = None
    if on_the_whole and not is_probe:
        objection = (
            _spread_objection(errors, cascade_errors, truth)
            or _slope_objection(errors, cascade_errors, truth, unit)
            or _lean_objection(errors, cascade_errors, truth)
            or _narrowness_objection(actual, cascade, truth)
            or _leaning_codes(errors, truth)
        )
    elif on_the_whole and truth.shares_noise:
        objection = _slope_objection(errors, cascade_errors, truth, unit) or _leaning_codes(errors, truth)
    unchecked = _too_noisy(truth, limit * unit)
    count = int((unchecked if excused is None else unchecked | excused).sum())
    worst = float(errors.abs().max())
    wrong = errors.abs() > limit if worst > limit else None
    return Comparison(actual, truth.data, wrong, unit, objection, count, None, worst, _rms(errors))


def errors_in_units(
    actual: Tensor, truth: Value, unit: Tensor, saturates: bool
) -> tuple[Tensor, Tensor | None]:
    """Signed errors, and where they say nothing. A NaN or infinity counts 0 if allowed, else infinity."""
    errors = actual - truth.data
    if truth.slack is not None:
        errors -= errors.clamp(-truth.slack, truth.slack)
    errors.div_(unit)
    if not saturates and (errors.sum() + unit.sum()).isfinite():
        return errors, None
    noise, largest = Noise(*truth.layers), truth.format.largest
    margin = thresholds.ELEMENT_UNITS * unit.nan_to_num(0, 0, 0)
    rises, falls = noise.high + margin >= largest, noise.low - margin <= -largest
    allowed = torch.where(
        truth.data.isnan(),
        actual.isnan(),
        (actual.isposinf() & rises & ~truth.data.isneginf())
        | (actual.isneginf() & falls & ~truth.data.isposinf())
        | (actual.isnan() & rises & falls),
    )
    if saturates:
        # A partial sum that is cut off loses at most its excess.
        excess = (noise.high - largest).clamp(min=0) + (-noise.low - largest).clamp(min=0)
        is_near = (actual - truth.data).abs() <= excess + margin
        allowed |= ((rises | falls) & is_near) | ~truth.data.isfinite()
    # A correct kernel may have overflowed in an earlier step.
    allowed |= truth.data.isfinite() & ~unit.isfinite() & (actual.isfinite() | truth.shares_noise)
    errors = errors.nan_to_num_(torch.inf, torch.inf, -torch.inf)
    return errors.masked_fill_(allowed, 0), allowed


def _spread_objection(errors: Tensor, cascade_errors: Tensor, truth: Value) -> str | None:
    noise = Noise(*truth.layers)
    # A sum that overflows in rank order has no typical error; one unit stands in for it.
    typical = float((noise.typical / noise.variance).nan_to_num_(0, 1).mean().sqrt())
    spread, usual = _rms(errors), max(_rms(cascade_errors), typical)
    has_few_causes = truth.shares_noise and _rows(errors) < thresholds.LEAST_DISTINCT_ROWS
    if spread <= thresholds.TIMES_THE_CASCADE * usual or has_few_causes or not _is_varied(truth.data):
        return None
    return f"its RMS error is {spread:.3g} noise units, where a plain implementation has {usual:.3g}"


def _slope_objection(errors: Tensor, cascade_errors: Tensor, truth: Value, unit: Tensor) -> str | None:
    """Where noise is coarse, a small wrong factor hides in every element but shows in the fit of them all."""
    signal = (truth.data / unit).nan_to_num_(0, 0, 0)
    energy = float(signal.square().sum())
    if not energy:
        return None
    tilt, cascade_tilt = (float((each * signal).sum()) / energy for each in (errors, cascade_errors))
    if truth.shares_noise:
        # At worst, all the elements of a row, or of a column, are off in the same way.
        lines = signal.abs().reshape(-1, signal.shape[-1])
        together = max(float(lines.sum(axis).norm()) for axis in (0, 1)) / energy
        least = truth.format.unit_roundoff if truth.format.bits == 16 else thresholds.LEAST_SLOPE_ERROR
        by_chance, varied = (
            least + thresholds.SHARED_SLOPE_UNITS * together,
            (truth.data, thresholds.LEAST_DISTINCT_ROWS),
        )
    else:
        by_chance = max(thresholds.ELEMENT_UNITS * _rms(errors) / energy**0.5, thresholds.LEAST_SLOPE_ERROR)
        varied = signal, thresholds.LEAST_DISTINCT_VALUES
    if abs(tilt) <= max(by_chance, thresholds.TIMES_THE_CASCADE * abs(cascade_tilt)) or not _is_varied(
        *varied
    ):
        return None
    return f"it follows the truth with a slope of {1 + tilt:.4f}"


def _lean_objection(errors: Tensor, cascade_errors: Tensor, truth: Value) -> str | None:
    """Truncating only doubles the RMS error, but the errors all point one way."""
    if truth.format is FP32:  # an accumulator's own drift leans too
        return None
    has_few_causes = truth.shares_noise and _rows(errors) < thresholds.LEAST_ROWS_OF_SHARED_NOISE
    # A scale that is fitted to a column of few values makes every column round alike.
    has_few_causes |= len(truth.data[..., 0].unique()) < thresholds.LEAST_DISTINCT_ROWS
    if has_few_causes and not _is_rounded_once(truth):
        return None
    least = max(thresholds.LEAST_LEAN * _rms(errors), thresholds.LEAST_LEAN_UNITS)
    for way, direction in (("toward zero", truth.data.nan_to_num(0).sign()), ("down", 1)):
        lean, cascade_lean = (-float((each * direction).mean()) for each in (errors, cascade_errors))
        # Values within a few steps of the format round alike.
        if lean > max(least, thresholds.TIMES_THE_CASCADE * abs(cascade_lean)) and _is_varied(
            truth.data.to(truth.format.host).float()
        ):
            return f"its errors lean {way}, {TRUNCATES}"
    return None


def _is_rounded_once(truth: Value) -> bool:
    """Whether nearly all of a usual element's noise comes from its last rounding."""
    shares = rounding_variance(truth.data, truth.format) / Noise(*truth.layers).variance
    return float(shares.nanmedian()) > thresholds.LAST_ROUNDING_SHARE


def _narrowness_objection(actual: Tensor, cascade: Tensor | None, truth: Value) -> str | None:
    """The noise of 8-bit steps can hide that the result itself was cut to such a format."""
    if cascade is None or not truth.lossy or truth.format not in (FP16, BF16, FP32):
        return None
    bits = thresholds.NARROW_MANTISSA_BITS

    def wide_share(values: Tensor) -> float:
        return float(((narrowed(values, bits) != values) & values.isfinite()).float().mean())

    is_narrow = not wide_share(actual) and wide_share(cascade) > 0.5
    is_narrow = is_narrow and _is_varied(truth.data) and _is_varied(actual, thresholds.LEAST_DISTINCT_ROWS)
    return f"none of its elements has more than {bits} mantissa bits" if is_narrow else None


def _leaning_codes(errors: Tensor, truth: Value) -> str | None:
    """Each quantised code may be off by one, but most of them must be right."""
    if truth.format is not INT8 or not _is_varied(truth.data, thresholds.LEAST_DISTINCT_ROWS):
        return None
    allowed = thresholds.LEAST_CODE_LEAN_UNITS + thresholds.SHARED_SLOPE_UNITS / _rows(errors) ** 0.5
    is_leaning = any(
        abs(float((errors * way).mean())) > allowed for way in (truth.data.nan_to_num(0).sign(), 1)
    )
    return "its codes are off in one direction, as if it did not round to the nearest" if is_leaning else None


def _too_noisy(truth: Value, tolerance: Tensor) -> Tensor:
    """Where a large error would pass. An element near zero is measured against the output's usual size."""
    size = truth.data.abs().nan_to_num_(0, 0)
    tolerance = tolerance if truth.slack is None else tolerance + truth.slack
    least = max(thresholds.UNCHECKED_ERROR * _rms(size), 2 * thresholds.ELEMENT_UNITS * truth.format.smallest)
    return tolerance > size.mul_(thresholds.UNCHECKED_ERROR).clamp_(min=least)


def _rows(values: Tensor) -> int:
    return values.numel() // values.shape[-1]


def _is_varied(values: Tensor, least: int = thresholds.LEAST_DISTINCT_VALUES) -> bool:
    return len(values[values.isfinite()].unique()) >= least


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def _if_any(mask: Tensor) -> Tensor | None:
    return mask if mask.any() else None
