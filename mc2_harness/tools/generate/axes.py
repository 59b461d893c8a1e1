"""Finds out what each size of an operator means, by changing it and looking at the inputs."""

from collections.abc import Iterator
from enum import Enum, auto
from functools import cache
from itertools import product
from typing import NamedTuple

from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.points import WORLD_SIZES, cells_of, filled, legal
from mc2_harness.op_interface.space import Point
from mc2_harness.tensors.specs import Role

# Operators that round a size up do so to less than this.
_PROBED_LENGTH = 256


class Axis(Enum):
    ROWS = auto()  # M, or tokens
    DEPTH = auto()  # K
    COLUMNS = auto()  # N, or the hidden size of an operator without a matmul
    OTHER = auto()  # such as the number of experts


class Axes(NamedTuple):
    sizes: dict[str, Axis]
    batch_options: tuple[str, ...]
    """Options that give an input one more axis."""

    def named(self, axis: Axis) -> list[str]:
        return [name for name, its_axis in self.sizes.items() if its_axis is axis]


_Shapes = list[tuple[Role, tuple[int, ...]]]


@cache
def axes_of(op: type[Operator]) -> Axes:
    plain, before = next(_plain_points(op), ({}, []))
    sizes = dict.fromkeys(op.sizes, Axis.OTHER)
    # A size may count only while some switch is on.
    switched = {**plain, **{name: True for name, values in op.options.items() if values[-1] is True}}
    for point in (plain, switched) if before else ():
        shapes = _shapes(op, point)
        for name in [name for name, axis in sizes.items() if axis is Axis.OTHER]:
            size, ranks = op.sizes[name], point["ranks"]
            longer = min(point[name] + _PROBED_LENGTH + -_PROBED_LENGTH % size.step(ranks), size.most(ranks))
            sizes[name] = _axis(shapes, _shapes(op, {**point, name: longer}))
    batch_options = [
        name
        for name, values in op.options.items()
        if before
        and (after := _shapes(op, {**plain, name: values[-1]}))
        and len(after[0][1]) > len(before[0][1])
    ]
    return Axes(sizes, tuple(batch_options))


def _plain_points(op: type[Operator]) -> Iterator[tuple[Point, _Shapes]]:
    for ranks, times in product(WORLD_SIZES, (1, 8, 64)):
        least = filled(op, {"ranks": ranks})
        point = {**least, **{name: min(least[name] * times, op.sizes[name].most(ranks)) for name in op.sizes}}
        if shapes := _shapes(op, point):
            yield point, shapes


def _shapes(op: type[Operator], point: Point) -> _Shapes:
    operator = legal(op, cells_of(op, point), point["ranks"])
    wanted = (Role.LEFT, Role.RIGHT, Role.DATA, Role.INDEX)
    return [(spec.role, spec.shape) for spec in operator.inputs(0) if spec.role in wanted] if operator else []


def _axis(before: _Shapes, after: _Shapes) -> Axis:
    if len(before) != len(after) or before == after:
        return Axis.OTHER
    changed = [(role, old, new) for (role, old), (_, new) in zip(before, after, strict=True) if old != new]
    wider = {role for role, old, new in changed if old[-1:] != new[-1:] and role is not Role.INDEX}
    if wider:
        return Axis.DEPTH if Role.LEFT in wider else Axis.COLUMNS
    return Axis.OTHER if any(role is Role.RIGHT for role, _, _ in changed) else Axis.ROWS
