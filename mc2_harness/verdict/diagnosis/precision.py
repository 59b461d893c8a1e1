"""Faults that lose precision, and how many mantissa bits the result behaves as having."""

import math
from collections.abc import Sequence

import torch

from mc2_harness.tensors.alterations import altered, narrowed
from mc2_harness.tensors.probe import Recipe
from mc2_harness.tensors.specs import Role
from mc2_harness.verdict.diagnosis.inquiry import Finding, Inquiry
from mc2_harness.verdict.looks import Look

# TF32 and fp16, HF32, bf16, e4m3 and e5m2.
_USUAL_BITS = (10, 11, 7, 3, 2)
# The relative RMS error of rounding to p mantissa bits is about this times 2^-p.
_ERROR_PER_STEP = 0.24
_LARGEST_RELATIVE_ERROR = 0.2
_LEAST_WRONG_SHARE = 0.02


def if_right_on_small_numbers(
    inquiry: Inquiry, looks: Sequence[Look], tiny: Recipe, exact: bool
) -> Finding | None:
    """Errors that are small, widespread, and gone when every sum fits in two or three bits."""
    share = float(inquiry.wrong.double().mean()) if inquiry.wrong.numel() else 0.0
    is_noise = _relative_error(inquiry) <= _LARGEST_RELATIVE_ERROR and share >= _LEAST_WRONG_SHARE
    if inquiry.group.anyone(inquiry.is_wrong and not is_noise) or inquiry.probe_again(tiny, exact):
        return None
    return lost_bits(inquiry, looks)


def lost_bits(failing: Inquiry, looks: Sequence[Look]) -> Finding:
    """Measured on the workbook's data, where every bit is in use, even if that call passed."""
    on_data = failing if looks[0].call.is_probe else Inquiry(failing.case, looks[0], failing.name)
    on_data.is_wrong, on_data.wrong = failing.is_wrong, on_data.finite
    full = on_data.format.mantissa_bits
    for bits in (bits for bits in _USUAL_BITS if bits < full):
        for truncate in (False, True):
            operands = altered(
                on_data.specs,
                on_data.inputs,
                (Role.LEFT, Role.RIGHT),
                lambda values, _, bits=bits, truncate=truncate: narrowed(values, bits, truncate),  # type: ignore[misc]
            )
            how = "truncated" if truncate else "rounded"
            sentence = f"{on_data.name} equals the result of operands {how} to {bits} mantissa bits"
            if finding := on_data.first_reproducing([(("low-precision", sentence), operands)]):
                return finding
    error = _relative_error(on_data)
    bits = min(round(math.log2(_ERROR_PER_STEP / error)), full) if 0 < error < math.inf else full
    sentence = f"{on_data.name} behaves as having {max(bits, 0)} mantissa bits"
    if not failing.group.anyone(looks[0].failed):
        sentence = f"an operand or a partial sum is kept in too few bits for the exact probe; on the case's data {sentence}"
    return on_data.agree(("low-precision", sentence)) or ("low-precision", sentence)


def _relative_error(inquiry: Inquiry) -> float:
    actual, expected = inquiry.actual[inquiry.finite], inquiry.expected[inquiry.finite]
    return float(torch.dist(actual, expected) / expected.norm())
