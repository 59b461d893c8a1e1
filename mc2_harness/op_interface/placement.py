"""Gives a case its ranks, and checks that it can run on them."""

from math import isfinite
from typing import TypeVar

from mc2_harness.cases.columns import ColumnError
from mc2_harness.op_interface.extras import extras_of
from mc2_harness.op_interface.layout import Layout
from mc2_harness.op_interface.operator import Operator

_Operator = TypeVar("_Operator", bound=Operator)


def ranks_wanted(operator: Operator) -> int | None:
    """None when any number will do."""
    if operator.uses_groups and operator.ep_size and operator.tp_size:
        return operator.world_size or operator.ep_size * operator.tp_size
    return operator.world_size


def placed(operator: _Operator, world_size: int, ep: int = 0, tp: int = 0) -> _Operator:
    """The case in a run of so many ranks. --ep and --tp replace the cells of a case that they fit."""
    own = operator.ep_size, operator.tp_size
    keeps_own = (ep, tp) == own or (all(own) and extras_of(operator).keeps_own_groups)
    if keeps_own or not operator.uses_groups or ep * tp != (operator.world_size or world_size):
        return operator.model_copy(update={"world_size": ranks_wanted(operator) or world_size})
    groups = {"ep_size": ep, "tp_size": tp, "ep_ranks_list": None, "tp_ranks_list": None}
    return operator.model_copy(update={"world_size": ep * tp, **groups})


def layout_of(operator: Operator) -> Layout:
    return Layout.of(operator) if operator.uses_groups else Layout(operator.ranks)


def validate(operator: Operator) -> None:
    """The operator's own `check`, and what holds for every operator. Raises ColumnError."""
    operator.check()
    for spec in operator.inputs(0):
        if not spec.format.is_float and not all(map(isfinite, spec.range)):
            raise ColumnError(None, f"{spec.name} is {spec.format.name}, which has no nan or inf")
