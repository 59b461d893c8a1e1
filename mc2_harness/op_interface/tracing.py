"""What tracing an operator's golden tells about a case."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, cast

from mc2_harness.golden.trace import Observations, Place, Trace, Traced, is_computed
from mc2_harness.golden.values import Inputs
from mc2_harness.op_interface.extras import extras_of
from mc2_harness.op_interface.mistakes import blaming
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import layout_of, specs_of
from mc2_harness.tensors.formats import FP32
from mc2_harness.tensors.products import Headroom
from mc2_harness.tensors.specs import Role, TensorSpec

_CACHE = "_traits"


class Workload(NamedTuple):
    """Of a busy rank."""

    input_bytes: int
    """On the host."""
    output_elements: int
    multiplications: int


@dataclass(frozen=True)
class Traits:
    """The same on every rank."""

    workload: Workload
    linear_in_columns: bool
    """Whether each output column depends linearly on that column of the weight and addends, and no other."""
    is_lossy: bool
    """Whether some step is not exact even on the probe."""
    applies: bool
    chains_products: bool
    """Whether some matmul takes a computed operand."""
    gathers_rows: bool
    """Whether it multiplies every rank's rows, and not only as many as it holds."""
    products: Mapping[str, str]
    """For each input that is multiplied by another as it is: a label that they share."""
    unread_inputs: frozenset[str]
    """Drawn inputs that the golden never asks for."""
    only_moves: bool
    """Whether every output is a copy of some inputs."""
    headroom: Headroom


class _WatchedDict(dict[str, Traced]):
    """Notes which inputs a golden asks for."""

    def __init__(self, by_name: Mapping[str, Traced], seen: Observations) -> None:
        super().__init__(by_name)
        self._seen = seen

    def __getitem__(self, name: str) -> Traced:
        self._seen.unread_inputs.discard(name)
        return super().__getitem__(name)


def traits_of(operator: Operator) -> Traits:
    """Of a placed case. Raises OperatorError if its golden has a mistake."""
    if _CACHE not in vars(operator):
        vars(operator)[_CACHE] = _traits(operator)
    return cast(Traits, vars(operator)[_CACHE])


def first_output(operator: Operator) -> Traced:
    return _trace(operator, 0)[2][0]


def _trace(operator: Operator, rank: int) -> tuple[dict[str, TensorSpec], Observations, Sequence[Traced]]:
    specs, layout, seen = specs_of(operator, rank), layout_of(operator), Observations()
    world = Place(rank, operator.ranks)
    ep_and_tp = [
        next((Place(group.index(rank), len(group)) for group in groups if rank in group), world)
        for groups in (layout.ep, layout.tp)
    ]
    x: Any = Inputs(
        {name: Traced(each.shape, each.format, seen, frozenset([name])) for name, each in specs.items()}
    )
    x.by_name = _WatchedDict(x.by_name, seen)
    seen.unread_inputs |= {name for name, spec in specs.items() if spec.role is not Role.INDEX}
    with blaming(type(operator), "golden"):
        returned = operator.golden(x, cast(Any, Trace(world, seen, ep_and_tp)))
        return specs, seen, _outputs(returned, operator)


def trace_on(operator: Operator, rank: int) -> tuple[Observations, Workload]:
    specs, seen, outputs = _trace(operator, rank)
    input_bytes = sum(prod(spec.shape) * spec.format.host.itemsize for spec in specs.values())
    computed = sum(prod(each.shape) for each in outputs if is_computed(each))
    moved = max(
        (prod(spec.shape) for spec in specs.values() if spec.role is Role.DATA and not spec.on_host),
        default=0,
    )
    elements = max(seen.computed_elements, computed, moved) or prod(outputs[0].shape)
    return seen, Workload(input_bytes, elements, seen.multiplications)


def _traits(operator: Operator) -> Traits:
    ranks = {0, operator.ranks - 1}
    seen, workloads = zip(*(trace_on(operator, rank) for rank in ranks), strict=True)
    products: dict[str, str] = {}
    for lefts, rights in (meeting for each in seen for meeting in each.meetings):
        names = sorted(lefts | rights)
        label = next(
            (products[name] for name in names if name in products), str(len(set(products.values())) or "")
        )
        products |= dict.fromkeys(names, label)
    workload = Workload(*map(max, zip(*workloads, strict=True)))
    if busiest := extras_of(operator).busiest_rank():
        workload = Workload(*busiest, workload.multiplications)
    return Traits(
        workload,
        linear_in_columns=bool(products) and not any(each.mixes_columns for each in seen),
        is_lossy=any(each.is_lossy for each in seen),
        applies=any(each.applies for each in seen),
        chains_products=any(each.chains_products for each in seen),
        gathers_rows=any(each.gathers_rows for each in seen),
        products=products,
        unread_inputs=frozenset(set.intersection(*(each.unread_inputs for each in seen))),
        only_moves=not any(each.formats for each in seen),
        headroom=_headroom(operator.ranks, seen, products),
    )


def _headroom(ranks: int, seen: Sequence[Observations], products: Mapping[str, str]) -> Headroom:
    formats = [number_format for each in seen for number_format in each.formats]
    reused = {products[name] for each in seen for name in each.elementwise if name in products}
    return Headroom(
        ranks,
        largest=min((each.largest for each in formats if each.bits > 8), default=FP32.largest),
        products={name: label for name, label in products.items() if label not in reused},
        linear=not any(each.applies or each.chains_products for each in seen),
        carries_nan=all(each.bits > 8 for each in formats),
    )


def _outputs(returned: object, operator: Operator) -> list[Traced]:
    if not isinstance(returned, dict) or not returned:
        raise TypeError('it must return a dict with at least one output, such as {"y": y}')
    for name, value in returned.items():
        if not isinstance(name, str) or not name.isidentifier():
            raise TypeError(f"an output is called {name!r}, but a name has only letters, digits and _")
        if not isinstance(value, Traced):
            raise TypeError(f"its output {name} is a {type(value).__name__}, not the result of a step of ops")
        if name in operator.opaque_outputs:
            raise ValueError(f"it computes {name}, but {name} is in opaque_outputs and is never compared")
    return list(returned.values())
