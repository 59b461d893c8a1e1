"""Faults that show in which elements are wrong, and in what they hold."""

from math import prod

import torch

from mc2_harness.devices.device import POISON_BYTE
from mc2_harness.results.wording import name_numbers
from mc2_harness.verdict.diagnosis.inquiry import ENOUGH_ELEMENTS, Finding, Inquiry
from mc2_harness.verdict.wrong_outputs import as_matrix, columns_in_view, rows_in_output

_FEW_ELEMENTS, _FEW_SHARE = 8, 0.01
_LEAST_REGION = 4
_DENSE, _MOST = 0.3, 0.8
# Poison that went through a sum is still this large, in formats that can hold it.
_POISONED = 1e35


def poison(inquiry: Inquiry) -> Finding | None:
    pattern = torch.full((8,), POISON_BYTE, dtype=torch.uint8).view(inquiry.format.stored)
    values = inquiry.actual[inquiry.wrong]
    poisoned = (values == float(inquiry.format.decode(pattern)[0])) | (
        values.abs() > _POISONED
    ) & values.isfinite()
    sentence = f"the kernel never wrote {describe(inquiry)}"
    return inquiry.agree(("unwritten", sentence) if _mostly(poisoned) else None)


def non_finite(inquiry: Inquiry) -> Finding | None:
    holds = "is nan or inf" if not inquiry.actual[inquiry.wrong].isfinite().all() else "hides a nan or inf"
    sentence = f"the result {holds} in {describe(inquiry)}"
    return inquiry.agree(("non-finite", sentence) if _mostly(~inquiry.finite[inquiry.wrong]) else None)


def left_at_zero(inquiry: Inquiry) -> Finding | None:
    values = inquiry.actual[inquiry.wrong]
    is_blank = len(values) >= ENOUGH_ELEMENTS and not values.any()
    # Zeros in place of just the negative values, or of just the tiny ones, were computed.
    is_blank = (
        is_blank and inquiry.checked.call.is_probe and bool((inquiry.expected[inquiry.wrong] > 0).any())
    )
    return inquiry.agree(("unwritten", f"the kernel left zeros in {describe(inquiry)}") if is_blank else None)


def isolated(inquiry: Inquiry) -> Finding | None:
    count, size = int(inquiry.wrong.sum()), inquiry.wrong.numel()
    is_few = count <= min(max(_FEW_ELEMENTS, _FEW_SHARE * size), size / 4) and not _region(inquiry)
    is_few = is_few and _rest_is_right(inquiry)
    return inquiry.agree(("isolated", f"all is right except {describe(inquiry)}") if is_few else None)


def region(inquiry: Inquiry) -> Finding | None:
    place = _rest_is_right(inquiry) and _region(inquiry)
    return inquiry.agree(("region", f"all is right except {place} of {inquiry.name}") if place else None)


def unknown(inquiry: Inquiry) -> Finding:
    objection = inquiry.checked.comparisons[inquiry.name].objection
    unexplained = f"the result is wrong in {describe(inquiry)}, and no known cause gives that"
    sentence = f"{inquiry.name}: {objection}" if objection else unexplained
    return inquiry.agree(("unknown", sentence)) or ("unknown", sentence)


def describe(inquiry: Inquiry) -> str:
    """The wrong part of the output, as a noun phrase."""
    count, size = int(inquiry.wrong.sum()), inquiry.wrong.numel()
    if place := _region(inquiry):
        return f"{place} of {inquiry.name}"
    is_whole = size == prod(inquiry.checked.truth[inquiry.name].shape)
    where = "" if is_whole else " in the columns that were compared closely"
    return f"{count} of {size} elements of {inquiry.name}{where}"


def _region(inquiry: Inquiry) -> str | None:
    """The rows, columns or tile that hold the wrong elements, unless they are scattered or everywhere."""
    wrong = as_matrix(inquiry.wrong)
    count, (height, width) = int(wrong.sum()), wrong.shape
    if count < _LEAST_REGION:
        return None
    rows, in_view = (wrong.any(axis).nonzero().flatten().tolist() for axis in (1, 0))
    columns = columns_in_view(inquiry.checked, inquiry.name)[in_view].tolist()
    numbers = rows_in_output(inquiry.checked, inquiry.name)[rows].tolist()
    name_rows, name_columns = name_numbers("row", numbers), name_numbers("column", columns)
    tall, wide = rows[-1] - rows[0] + 1, in_view[-1] - in_view[0] + 1
    spans_rows = tall > _MOST * height
    spans_columns = columns[-1] - columns[0] + 1 > _MOST * inquiry.checked.truth[inquiry.name].shape[-1]
    if len(rows) < height and spans_columns and count >= _DENSE * len(rows) * width:
        return name_rows
    spares_columns = not spans_columns or len(columns) <= _MOST * width
    if height >= _LEAST_REGION and spans_rows and spares_columns and count >= _DENSE * height * len(columns):
        return name_columns
    if not (spans_rows and spans_columns) and count >= _DENSE * tall * wide:
        return f"{name_rows}, {name_columns}"
    return None


def _rest_is_right(inquiry: Inquiry) -> bool:
    """False when the wrong elements are only the largest of errors that are too large everywhere."""
    rest = inquiry.finite & ~inquiry.wrong
    return bool((inquiry.actual - inquiry.expected)[rest].norm() <= inquiry.unit[rest].norm())


def _mostly(holds: torch.Tensor) -> bool:
    return 2 * int(holds.sum()) > len(holds)
