"""Holds a case against all that its operator declares: chips, ranks, sizes and limits."""

from collections.abc import Iterator

from mc2_harness.devices.choice import CHIPS
from mc2_harness.op_interface.extras import class_extras_of
from mc2_harness.op_interface.limits import Target
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import layout_of

_OUTSIDE = "outside CANN's documented limits: "


def objections(operator: Operator, target: Target) -> list[str]:
    """Every reason why CANN may refuse this case."""
    return [*of_chip(operator, target), *of_every_chip(operator, target)]


def of_every_chip(operator: Operator, target: Target) -> Iterator[str]:
    yield from (_OUTSIDE + warning for warning in operator.warnings())
    yield from _broken(operator, target, is_for_all=True)


def of_chip(operator: Operator, target: Target, any_ranks: bool = False) -> Iterator[str]:
    """What the target's chip demands beyond the rules of every chip."""
    if absence := why_absent(type(operator), target):
        yield absence
        return
    if (chip := target.family) and chip in operator.chips:
        if not operator.runs_on(chip):
            yield f"{operator.name} in this mode is not documented for {chip}"
        if not any_ranks and (ranks := len(layout_of(operator).ep_group(0))) not in operator.chips[chip]:
            yield f"{operator.name} is not documented for {ranks} ranks on {chip}"
    yield from _broken(operator, target, is_for_all=False)


def why_absent(op: type[Operator], target: Target) -> str | None:
    """Why the target has no case of this operator."""
    if op.chips and target.family in CHIPS and target.family not in op.chips:
        return f"{op.name} is not documented for {target.family}"
    for limit in class_extras_of(op).limits:
        if limit.holds is None and limit.binds(target):
            return f"{_OUTSIDE}{limit}"
    return None


def _broken(operator: Operator, target: Target, is_for_all: bool) -> Iterator[str]:
    for limit in class_extras_of(type(operator)).limits:
        is_wanted = bool(limit.chips) != is_for_all and limit.binds(target)
        if is_wanted and limit.holds and not limit.holds(operator):
            yield f"{_OUTSIDE}{limit}"
