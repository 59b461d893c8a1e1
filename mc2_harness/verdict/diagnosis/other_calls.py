"""Faults that depend on memory, on other calls, or on chance."""

from collections.abc import Iterator, Sequence

from mc2_harness.devices.device import NAN_BYTE
from mc2_harness.tensors.alterations import ROWS, taken_from
from mc2_harness.tensors.specs import Role
from mc2_harness.verdict.call_checks import CallCheck
from mc2_harness.verdict.calls import Call, call_in_a_row, run_cascade
from mc2_harness.verdict.diagnosis.inquiry import Finding, Hypothesis, Inquiry
from mc2_harness.verdict.diagnosis.patterns import describe
from mc2_harness.verdict.uploads import FINITE_GUARD

_REPEATS = 2


def depends_on_storage_offset(first: Inquiry, others: Iterator[Inquiry]) -> Finding | None:
    """Named only if plain tensors make every failed call right, since a waiver may rest on this name."""
    if not first.checked.call.is_probe:
        return None
    if first.is_unchanged_by(first.inputs, with_offset=False):
        first.repeats += 1
        return None
    for each in (first, *others):
        if not each.is_right_on(
            each.inputs, NAN_BYTE if each.checked.call.in_nan_memory else FINITE_GUARD, with_offset=False
        ):
            return None
        if not first.is_unchanged_by(first.inputs):
            return None
    sentence = (
        "the kernel ignores the storage offset: it is right on plain tensors, "
        "and wrong when an input is a view that begins later in its storage"
    )
    return first.agree(("storage-offset", sentence))


def depends_on_foreign_memory(inquiry: Inquiry) -> Finding | None:
    call = inquiry.checked.call
    if not call.in_nan_memory or call.repeats:
        return None
    for _ in range(_REPEATS):
        if not inquiry.is_right_on(call.inputs) or inquiry.is_right_on(call.inputs, NAN_BYTE):
            return None
    sentence = (
        f"the result is wrong in {describe(inquiry)} when free memory and the bytes next to the inputs "
        "hold NaN, and right when they do not: the kernel reads outside its tensors, or before it writes"
    )
    return inquiry.agree(("out-of-bounds", sentence))


def depends_on_refilling(inquiry: Inquiry, call_checks: Sequence[CallCheck]) -> Finding | None:
    """Only the last call is wrong, whose tensors had held the inputs of the call before it."""
    if not inquiry.checked.call.repeats:
        return None
    before, inputs = call_checks[-2].call.inputs, inquiry.inputs
    kept = {"all its inputs": before} | {name: inputs | {name: before[name]} for name in inputs}
    return inquiry.first_reproducing(
        (
            ("stale", f"after its tensors were refilled in place, the kernel used the old values of {what}"),
            mixed,
        )
        for what, mixed in kept.items()
    )


def depends_on_other_calls(inquiry: Inquiry, call_checks: Sequence[CallCheck]) -> Finding | None:
    index = next(index for index, checked in enumerate(call_checks) if checked is inquiry.checked)
    neighbours = {
        which: call_checks[place]
        for which, place in (("previous", index - 1), ("next", index + 1), ("last but one", index - 2))
        if 0 <= place < len(call_checks)
    }
    if finding := inquiry.agree(_holds_other_output(inquiry, neighbours)):
        return finding
    repeats = all(inquiry.is_unchanged_by(inquiry.inputs) for _ in range(_REPEATS - inquiry.repeats))
    # A kernel that keeps an input for good repeats itself, but was right the first time.
    if repeats and inquiry.group.anyone(call_checks[0].failed):
        return None
    if finding := inquiry.first_reproducing(_mixtures(inquiry, neighbours, by_rank=not repeats)):
        return finding
    if repeats:
        return None
    for count, whose in ((1, "the previous call's inputs"), (2, "the inputs of 2 calls ago")):
        if count <= index and _follows_from(
            inquiry, [each.call for each in call_checks[index - count : index]]
        ):
            return inquiry.agree(("stale", f"{whose} decide {describe(inquiry)}"))
    sentence = f"the same inputs can give different results; this one is wrong in {describe(inquiry)}"
    return inquiry.agree(("nondeterministic", sentence))


def _follows_from(inquiry: Inquiry, earlier: Sequence[Call]) -> bool:
    """Whether the same wrong output comes back whenever these calls come first, and only then."""
    for turn in range(_REPEATS):
        # The turns differ in length, so a fault that comes every few calls does not follow them.
        for call in (*[inquiry.checked.call] * turn, *earlier):
            case = inquiry.case.in_round(call.routing_round)
            like = call.cascade or run_cascade(case, case.upload(call.inputs))
            call_in_a_row(case, [case.upload(call.inputs)], like)
        if not inquiry.is_unchanged_by(inquiry.inputs) or inquiry.is_unchanged_by(inquiry.inputs):
            return False
    return True


def _holds_other_output(inquiry: Inquiry, neighbours: dict[str, CallCheck]) -> Finding | None:
    for which, checked in neighbours.items():
        if checked.failed:  # the same mistake twice is not left over from either call
            continue
        other = inquiry.in_view(checked.call)
        if inquiry.explains(other, 0 * other, inquiry.wrong):
            return "stale", f"the {which} call's result is found in {describe(inquiry)}"
        total = inquiry.expected + other
        if inquiry.explains(
            total, 4 * inquiry.format.unit_roundoff * total.abs() + inquiry.unit, inquiry.wrong
        ):
            return "stale", f"the {which} call's result is added to {describe(inquiry)}"
    return None


def _mixtures(inquiry: Inquiry, neighbours: dict[str, CallCheck], by_rank: bool) -> Iterator[Hypothesis]:
    """The inputs, with some of them taken from another call on some ranks."""
    ranks = range(inquiry.group.size)
    holders = {"all ranks": set(ranks)}
    if by_rank:
        holders |= {f"rank {rank}": {rank} for rank in ranks}
        holders |= {f"all ranks but {rank}": set(ranks) - {rank} for rank in ranks if len(ranks) > 2}
    parts = {"inputs": tuple(Role), "x1": ROWS, "weight": (Role.RIGHT,)}
    for who, members in holders.items():
        for part, roles in parts.items():
            for which, checked in neighbours.items():
                mixed = taken_from(inquiry.specs, inquiry.inputs, checked.call.inputs, roles)
                finding: Finding = (
                    "stale",
                    f"{inquiry.name} is computed from the {which} call's {part} of {who}",
                )
                yield finding, mixed if inquiry.group.rank in members else inquiry.inputs
