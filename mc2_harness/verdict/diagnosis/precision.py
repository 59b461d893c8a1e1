"""Faults that lose precision, and how many mantissa bits the result behaves as having."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import torch

from mc2_harness.tensors.alterations import narrowed
from mc2_harness.tensors.probe import Recipe
from mc2_harness.tensors.specs import Role
from mc2_harness.verdict.call_checks import CallCheck
from mc2_harness.verdict.diagnosis import patterns
from mc2_harness.verdict.diagnosis.inquiry import Finding, Hypothesis, Inquiry

# TF32 and fp16, HF32, bf16, e4m3 and e5m2.
_USUAL_BITS = (10, 11, 7, 3, 2)
# The relative RMS error of rounding to p mantissa bits is about this times 2^-p.
_ERROR_PER_STEP = 0.24
_LARGEST_RELATIVE_ERROR = 0.2
_LEAST_WRONG_SHARE = 0.02


def rounded_output(inquiry: Inquiry) -> Finding | None:
    def fits(bits: int) -> bool:
        return inquiry.explains(narrowed(inquiry.expected, bits), 0 * inquiry.unit, inquiry.finite)

    bits = next(filter(fits, range(1, inquiry.format.mantissa_bits)), None)
    sentence = f"{inquiry.name} equals the truth rounded to {bits} mantissa bits"
    return inquiry.agree(("low-precision", sentence) if bits else None)


def if_right_on_small_numbers(
    inquiry: Inquiry, call_checks: Sequence[CallCheck], tiny: Recipe, exact: bool
) -> Finding | None:
    """Errors that are small, widespread, and gone when every sum fits in two or three bits."""
    share = float(inquiry.wrong.double().mean()) if inquiry.wrong.numel() else 0.0
    is_noise = _relative_error(inquiry) <= _LARGEST_RELATIVE_ERROR and share >= _LEAST_WRONG_SHARE
    if inquiry.group.anyone(inquiry.is_wrong and not is_noise) or inquiry.probe_again(tiny, exact):
        return None
    return lost_bits(inquiry, call_checks)


def lost_bits(failing: Inquiry, call_checks: Sequence[CallCheck]) -> Finding:
    """Measured on the workbook's data, where every bit is in use, even if that call passed."""
    on_data = failing if call_checks[0].call.is_probe else Inquiry(failing.case, call_checks[0], failing.name)
    on_data.is_wrong, on_data.wrong = failing.is_wrong, on_data.finite
    if finding := on_data.first_reproducing(_narrowed_operands(on_data)):
        return finding
    if on_data.group.anyone(on_data.is_wrong and _mantissa_bits(on_data) == 0):
        return patterns.unknown(failing)  # nothing of the result is left, so precision is not the cause
    sentence = f"{on_data.name} behaves as having {_mantissa_bits(on_data)} mantissa bits"
    if not failing.group.anyone(call_checks[0].failed):
        sentence = f"an operand or a partial sum is too narrow for the probe; on the case's data {sentence}"
    return on_data.agree(("low-precision", sentence)) or ("low-precision", sentence)


def _mantissa_bits(inquiry: Inquiry) -> int:
    error, full = _relative_error(inquiry), inquiry.format.mantissa_bits
    by_error = round(math.log2(_ERROR_PER_STEP / error)) if 0 < error < math.inf else full
    by_error = min(max(by_error, 0), full)
    # Several roundings to one format look like a single one to a bit or two fewer, but leave its mark.
    values = inquiry.actual[inquiry.finite]
    formats = range(by_error, min(by_error + 3, full))
    return next((bits for bits in formats if torch.equal(narrowed(values, bits), values)), by_error)


def _narrowed_operands(inquiry: Inquiry) -> Iterator[Hypothesis]:
    operands = {name: spec for name, spec in inquiry.specs.items() if spec.role in (Role.LEFT, Role.RIGHT)}
    widest = max((spec.format.mantissa_bits for spec in operands.values()), default=0)
    for bits, how in product([bits for bits in _USUAL_BITS if bits < widest], ("rounded", "truncated")):
        narrow = {name: narrowed(inquiry.inputs[name], bits, how == "truncated") for name in operands}
        sentence = f"{inquiry.name} equals the result of operands {how} to {bits} mantissa bits"
        yield ("low-precision", sentence), inquiry.inputs | narrow


def _relative_error(inquiry: Inquiry) -> float:
    actual, expected = inquiry.actual[inquiry.finite], inquiry.expected[inquiry.finite]
    return float(torch.dist(actual, expected) / expected.norm())
