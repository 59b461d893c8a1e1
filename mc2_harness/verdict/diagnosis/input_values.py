"""Faults that need certain input values. The kernel is called again without them."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mc2_harness.tensors.formats import E8M0, Format
from mc2_harness.tensors.specs import HostInputs, Role, TensorSpec
from mc2_harness.verdict.call_checks import CallCheck
from mc2_harness.verdict.diagnosis.inquiry import Finding, Inquiry
from mc2_harness.verdict.diagnosis.patterns import describe
from mc2_harness.verdict.thresholds import ELEMENT_UNITS

# A failure that is only just one can vanish under any change of the data.
_CLEAR_UNITS = 2 * ELEMENT_UNITS
_ORDINARY_POWER = -4


class _Kind(NamedTuple):
    """Some values of one input, and how to replace them by ordinary ones."""

    name: str
    words: str
    without: Callable[[Tensor], Tensor]


def special_values(failing: Inquiry, call_checks: Sequence[CallCheck]) -> Finding | None:
    """Single codes and classes of codes, such as -128 or the subnormals."""
    inquiry = _on_data(failing, call_checks)
    if inquiry is None:
        return None
    kinds = [kind for spec in _drawn(inquiry) for kind in _kinds(spec) if _occurs(inquiry, kind)]
    if not kinds or not inquiry.is_right_on(_without(inquiry.inputs, kinds)):
        return None
    needed = list(kinds)
    # The later kinds hold the earlier ones, so they are dropped first.
    for kind in reversed(kinds):
        others = [each for each in needed if each is not kind]
        if others and inquiry.is_right_on(_without(inquiry.inputs, others)):
            needed = others
    return _finding(inquiry, " or ".join(f"{kind.name} holds {kind.words}" for kind in needed))


def magnitudes(failing: Inquiry, call_checks: Sequence[CallCheck]) -> Finding | None:
    """Values above or below some power of two. They keep their mantissas, so lost precision still shows."""
    inquiry = _on_data(failing, call_checks)
    if inquiry is None:
        return None
    for spec in _drawn(inquiry):
        if limit := _needed_magnitude(inquiry, spec):
            return _finding(inquiry, f"{spec.name} holds {limit}")
    return None


def _on_data(failing: Inquiry, call_checks: Sequence[CallCheck]) -> Inquiry | None:
    """The call with the case's own data, if it fails clearly and fails again."""
    checked = call_checks[0]
    inquiry = None if checked.call.is_probe else Inquiry.of_first_wrong_output(failing.case, checked)
    if inquiry is None:
        return None
    is_near = (inquiry.actual - inquiry.expected).abs() <= _CLEAR_UNITS * inquiry.unit
    # Where the golden itself is NaN or inf, the fault is that the result hides it.
    is_clear = inquiry.group.anyone(bool((inquiry.wrong & ~is_near & inquiry.expected.isfinite()).any()))
    return inquiry if is_clear and not inquiry.is_right_on(inquiry.inputs) else None


def _finding(inquiry: Inquiry, condition: str) -> Finding | None:
    is_finite = not inquiry.group.anyone(not bool(inquiry.finite[inquiry.wrong].all()))
    state = "wrong" if is_finite else "wrong, with NaN or inf,"
    return inquiry.agree(
        ("input-values", f"the result is right unless {condition}; here it is {state} in {describe(inquiry)}")
    )


def _drawn(inquiry: Inquiry) -> list[TensorSpec]:
    return [spec for spec in inquiry.specs.values() if spec.role not in (Role.INDEX, Role.CALIBRATED)]


def _occurs(inquiry: Inquiry, kind: _Kind) -> bool:
    values = inquiry.inputs[kind.name]
    return inquiry.group.anyone(
        not torch.equal(kind.without(values).double().nan_to_num(), values.double().nan_to_num())
    )


def _without(inputs: HostInputs, kinds: Sequence[_Kind]) -> HostInputs:
    inputs = dict(inputs)
    for kind in kinds:
        inputs[kind.name] = kind.without(inputs[kind.name])
    return inputs


def _kinds(spec: TensorSpec) -> Iterator[_Kind]:
    name, number_format = spec.name, spec.format
    if not number_format.is_float:
        lowest = int(-number_format.largest - 1)
        yield _Kind(name, str(lowest), lambda values: values.clamp(min=lowest + 1))
        return
    yield _Kind(name, "NaN or inf", lambda values: values.nan_to_num(1, 1, -1))
    if number_format is not E8M0:
        normal = _least_normal(number_format)

        def raised(values: Tensor, also_zeros: bool) -> Tensor:
            is_low = (values.abs() < normal) & ((values != 0) | also_zeros)
            return values.where(~is_low, torch.full_like(values, normal).copysign(values))

        yield _Kind(name, "subnormal values", lambda values: raised(values, False))
        yield _Kind(name, "zeros or subnormal values", lambda values: raised(values, True))
    if spec.role is Role.SCALE:
        yield _Kind(name, "negative values", Tensor.abs)


def _least_normal(number_format: Format) -> float:
    # The subnormals of hif8 are its seven least powers of two.
    return number_format.smallest * 2.0 ** (
        7 if number_format.name == "hif8" else number_format.mantissa_bits
    )


def _needed_magnitude(inquiry: Inquiry, spec: TensorSpec) -> str | None:
    values = inquiry.inputs[spec.name].double()
    is_number = values.isfinite() & (values != 0)
    fractions, exponents = values.frexp()
    present = exponents[is_number].unique().tolist()
    powers = sorted({power for own in inquiry.group.share(present) for power in own})

    def is_right_within(low: int, high: int) -> bool:
        limited = torch.ldexp(fractions, exponents.clamp(low, high)).where(is_number, values)
        return inquiry.is_right_on(inquiry.inputs | {spec.name: spec.format.round(limited)})

    # Floats are not limited beyond the ordinary sizes: an output that underflows, or that one huge addend
    # decides, would hide any fault. Integers that are limited to a few values are as easy as the probe's.
    is_float = spec.format.is_float
    highs = [power for power in powers if power >= 0] if is_float else powers[len(powers) // 2 :]
    if len(highs) > 1 and is_right_within(powers[0], highs[0]):
        first = bisect_left(
            highs, True, 1, len(highs) - 1, key=lambda high: not is_right_within(powers[0], high)
        )
        return f"values as large as {2.0 ** (highs[first] - 1):.6g}"
    lows = [power for power in powers if power <= _ORDINARY_POWER]
    if len(lows) > 1 and is_right_within(lows[-1], powers[-1]):
        first = bisect_left(lows, True, 1, len(lows) - 1, key=lambda low: is_right_within(low, powers[-1]))
        return f"values below {2.0 ** (lows[first] - 1):.6g}"
    return None
