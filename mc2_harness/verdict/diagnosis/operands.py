"""Faults in how the kernel reads its operands, its bias or its scales."""

from bisect import bisect_left
from dataclasses import replace

from mc2_harness.op_interface.extras import extras_of
from mc2_harness.tensors import alterations
from mc2_harness.tensors.alterations import altered, without_inner
from mc2_harness.tensors.probe import Recipe
from mc2_harness.tensors.specs import HostInputs, Role
from mc2_harness.verdict.diagnosis.inquiry import ENOUGH_ELEMENTS, Finding, Hypothesis, Inquiry
from mc2_harness.verdict.rank_case import RankCase


def lost_altogether(inquiry: Inquiry) -> Finding | None:
    if not inquiry.has(Role.RIGHT):
        return None
    sentence = (
        f"{inquiry.name} equals the result without any product: all of K={_inner_size(inquiry)} is lost"
    )
    nothing = without_inner(inquiry.specs, inquiry.inputs, slice(None))
    return inquiry.first_reproducing([(("inner-tail", sentence), nothing)])


def lost_at_an_end(inquiry: Inquiry) -> Finding | None:
    if not inquiry.has(Role.RIGHT):
        return None
    last = _inner_size(inquiry) - 1
    places = [(last, None), (0, None), *((last, rank) for rank in range(inquiry.group.size))]
    return next(filter(None, (_lost_around(inquiry, k, rank) for k, rank in places)), None)


def lost_in_the_middle(inquiry: Inquiry) -> Finding | None:
    """Erases ever more of K from its start. Most of the error goes when the lost part does."""
    if not inquiry.has(Role.RIGHT):
        return None
    error = (inquiry.actual - inquiry.expected).norm()

    def clears(k: int) -> bool:
        inputs = without_inner(inquiry.specs, inquiry.inputs, slice(k + 1))
        left = (inquiry.in_view(inquiry.call_with(inputs)) - inquiry.truth_of(inputs)).norm()
        return not inquiry.group.anyone(inquiry.is_wrong and bool(left > error / 2))

    return _lost_around(inquiry, bisect_left(range(_inner_size(inquiry) - 1), True, key=clears), None)


def _inner_size(inquiry: Inquiry) -> int:
    return max(spec.shape[-2:][0] for spec in inquiry.specs.values() if spec.role is Role.RIGHT)


def _lost_around(inquiry: Inquiry, k: int, rank: int | None) -> Finding | None:
    """Erases k, and then its neighbours, for as long as the kernel does not notice."""

    def without(first: int, last: int) -> HostInputs:
        if rank not in (None, inquiry.group.rank):
            return inquiry.inputs
        return without_inner(inquiry.specs, inquiry.inputs, slice(first, last + 1))

    def notices(other: int) -> bool:
        return not inquiry.is_unchanged_by(without(min(k, other), max(k, other)))

    if notices(k):
        return None
    inner = _inner_size(inquiry)
    first = k - bisect_left(range(k - 1, -1, -1), True, key=notices)
    last = k + bisect_left(range(k + 1, inner), True, key=notices)
    if last - first + 1 == inner:
        return None
    part = f"the last {inner - first}" if last == inner - 1 else f"k = {first} to {last}"
    where = "" if rank is None else f" on rank {rank}"
    sentence = f"{inquiry.name} equals the result without {part} of K={inner}{where}"
    return inquiry.first_reproducing([(("inner-tail", sentence), without(first, last))])


def misread(inquiry: Inquiry) -> Finding | None:
    specs, inputs = inquiry.specs, inquiry.inputs
    if not inquiry.has(Role.RIGHT):
        return None
    causes = {
        "the weight's strides are ignored or its transposition is mistaken": (
            [Role.RIGHT],
            alterations.misread,
        ),
        "x1 is read as if transposed": ([Role.LEFT], alterations.misread),
        "the two halves of each packed byte are swapped": ([Role.RIGHT], alterations.nibbles_swapped),
        "rows are multiplied by a neighbouring expert's weight": ([Role.RIGHT], alterations.next_expert),
    }
    hypotheses: list[Hypothesis] = [
        (("layout", sentence), altered(specs, inputs, roles, alter))
        for sentence, (roles, alter) in causes.items()
    ]
    return inquiry.first_reproducing(hypotheses)


def other_reading(inquiry: Inquiry) -> Finding | None:
    for fault, operator in extras_of(inquiry.case.operator).other_readings():
        truth = RankCase(operator, inquiry.case.rank).truth(inquiry.inputs, inquiry.checked.view)[
            inquiry.name
        ]
        sentence = (
            f"{inquiry.name} follows the other reading of the {fault}, on which CANN's documents disagree"
        )
        found: Finding = ("bias" if fault == "bias" else "scale", sentence)
        if finding := inquiry.agree(found if inquiry.is_reproduced_by(truth) else None):
            return finding
    return None


def needs_bias_or_scales(inquiry: Inquiry, recipe: Recipe, exact: bool) -> Finding | None:
    """A kernel that is right once these have no effect has its fault in them, whatever it is."""
    is_slight = inquiry.is_wrong and int(inquiry.wrong.sum()) < ENOUGH_ELEMENTS
    if not inquiry.checked.call.is_probe or inquiry.group.anyone(is_slight):
        return None
    trials: list[tuple[tuple[Role, ...], Finding]] = [
        ((Role.ADDEND,), ("bias", f"the result is right only without {inquiry.addends}")),
        ((Role.OFFSET,), ("scale", "the result is right only while the offsets are zero")),
        (
            (Role.SCALE,),
            ("scale", "the result is right only while every scale is 1: check how they are indexed"),
        ),
    ]
    for roles, finding in trials:
        if inquiry.has(roles[0]) and not inquiry.probe_again(replace(recipe, neutral=roles), exact):
            return finding
    return None
