"""Gives a case its ranks, and checks that it can run on them."""

from math import ceil, isfinite
from typing import TypeVar

from mc2_harness.cases.columns import ColumnError
from mc2_harness.devices.choice import CHIPS
from mc2_harness.golden.values import Inputs
from mc2_harness.op_interface.extras import extras_of
from mc2_harness.op_interface.layout import Layout
from mc2_harness.op_interface.mistakes import blaming
from mc2_harness.op_interface.operator import Operator
from mc2_harness.tensors.specs import TensorSpec

_Operator = TypeVar("_Operator", bound=Operator)
# With three, a call differs from both of the two before it, which share the halves of a double buffer.
ROUNDS = 3
# What HCCL takes if HCCL_BUFFSIZE is unset.
DEFAULT_BUFFER_MB = 200
_RESERVED_INPUT_NAMES = frozenset(dir(Inputs({})))


def ranks_wanted(operator: Operator) -> int | None:
    """Of all its subgroups together. None when any number will do."""
    size = _group_size(operator)
    return size and size * operator.subgroups


def _group_size(operator: Operator) -> int | None:
    if operator.uses_groups and operator.ep_size and operator.tp_size:
        return operator.world_size or operator.ep_size * operator.tp_size
    return operator.world_size


def placed(operator: _Operator, world_size: int, ep: int = 0, tp: int = 0) -> _Operator:
    """The case in a run of so many ranks. --ep and --tp replace the cells of a case that they fit."""
    world_size = max(world_size // operator.subgroups, 1)
    own = operator.ep_size, operator.tp_size
    keeps_own = (ep, tp) == own or (all(own) and extras_of(operator).keeps_own_groups)
    if keeps_own or not operator.uses_groups or ep * tp != (operator.world_size or world_size):
        return operator.model_copy(update={"world_size": _group_size(operator) or world_size})
    groups = {"ep_size": ep, "tp_size": tp, "ep_ranks_list": None, "tp_ranks_list": None}
    return operator.model_copy(update={"world_size": ep * tp, **groups})


def layout_of(operator: Operator) -> Layout:
    whole = Layout(operator.ranks * operator.subgroups, subgroups=operator.subgroups)
    layout = Layout.of(operator) if operator.uses_groups else whole
    needed = buffer_need(operator)[0]
    return layout._replace(
        owner=operator.name if operator.own_communicator else "",
        buffer_mb=needed and max(needed, DEFAULT_BUFFER_MB),
    )


def buffer_need(operator: Operator, chip: str | None = None) -> tuple[int, str]:
    """The MB of HCCL_BUFFSIZE on this chip, or else on the one that needs the most, and that chip."""
    chips = list(operator.chips or CHIPS)
    with blaming(type(operator), "buffer_bytes"):
        return max(
            (ceil(operator.buffer_bytes(each) / 2**20), each) for each in ([chip] if chip in chips else chips)
        )


def rounds_of(operator: _Operator) -> list[_Operator]:
    """The case under each of its routings."""
    rounds = [operator]
    for number in range(1, ROUNDS if operator.changes_routing else 1):
        rounds.append(operator.model_copy())
        rounds[-1]._routing_round = number
    return rounds


def specs_of(operator: Operator, rank: int) -> dict[str, TensorSpec]:
    """One rank's inputs by name."""
    specs: dict[str, TensorSpec] = {}
    with blaming(type(operator), "inputs"):
        for spec in operator.inputs(rank):
            if not isinstance(spec, TensorSpec):
                raise TypeError(f"it gave a {type(spec).__name__}, expected an input such as left(...)")
            if spec.name in specs:
                raise ValueError(f"two inputs are called {spec.name}")
            if spec.name in _RESERVED_INPUT_NAMES:
                raise ValueError(f"{spec.name} is a reserved name: call the input something else")
            specs[spec.name] = spec
    return specs


def validate(operator: Operator) -> None:
    """The operator's own `check`, and what holds for every operator. Raises ColumnError."""
    for name, size in operator.sizes.items():
        if size.divides_by_ranks and (value := vars(operator).get(name, 0)) % operator.ranks:
            raise ColumnError(name, f"{name}={value} does not divide by {operator.ranks} ranks")
    for routed in rounds_of(operator):
        with blaming(type(operator), "check"):
            routed.check()
        for spec in specs_of(routed, 0).values():
            if not spec.format.is_float and not all(map(isfinite, spec.range)):
                raise ColumnError(None, f"{spec.name} is {spec.format.name}, which has no nan or inf")
