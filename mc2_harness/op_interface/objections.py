"""Holds a case against all that its operator declares: chips, ranks, sizes and limits."""

from collections.abc import Callable, Iterator

from mc2_harness.devices.choice import CHIPS
from mc2_harness.op_interface.extras import class_extras_of
from mc2_harness.op_interface.limits import Limit, Target
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import layout_of

_OUTSIDE = "outside CANN's documented limits: "


def objections(operator: Operator, target: Target) -> list[str]:
    """Every reason why CANN may refuse this case."""
    return [*of_chip(operator, target), *of_every_chip(operator, target)]


def skip_reasons(operator: Operator, target: Target) -> list[str]:
    """What makes a refusal a SKIP. On the cpu or an unknown chip, nothing does."""
    return objections(operator, target) if target.family in CHIPS else []


def of_every_chip(operator: Operator, target: Target) -> Iterator[str]:
    yield from (_OUTSIDE + warning for warning in operator.warnings())
    yield from _broken(operator, target, lambda limit: not limit.chips)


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
    yield from _broken(operator, target, lambda limit: limit.chips and not (any_ranks and limit.counts_ranks))


def why_absent(op: type[Operator], target: Target) -> str | None:
    """Why the target has no case of this operator."""
    if op.chips and target.family in CHIPS and target.family not in op.chips:
        return f"{op.name} is not documented for {target.family}"
    for limit in class_extras_of(op).limits:
        if limit.holds is None and limit.binds(target):
            return f"{_OUTSIDE}{limit}"
    return None


def why_not_to_try(operator: Operator, target: Target) -> str | None:
    """A broken limit that the kernel would not notice."""
    return next(_broken(operator, target, lambda limit: not limit.refuses), None)


def chips_that_refuse(operator: Operator) -> list[str]:
    """Those whose own limits the case breaks."""
    return [
        chip for chip in operator.chips if any(_broken(operator, Target(chip), lambda limit: limit.chips))
    ]


def _broken(operator: Operator, target: Target, is_wanted: Callable[[Limit], object]) -> Iterator[str]:
    for limit in filter(is_wanted, class_extras_of(type(operator)).limits):
        if limit.binds(target) and limit.holds and not limit.holds(operator):
            yield f"{_OUTSIDE}{limit}"
