"""Keeps the numbers of shipped rows when a limit is added: only the rows that break it are replaced."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from functools import cache
from itertools import product

from mc2_harness.op_interface.extras import class_extras_of
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.points import WORLD_SIZES, Cells, cells_of, label_of, legal
from mc2_harness.op_interface.space import Point
from mc2_harness.tools.generate.scope import Scope
from mc2_harness.tools.generate.triggers import Triggers

_MULTIPLES = (8, 16, 64, 128)
_DIVISORS = (2, 4, 8, 16)


@cache
def as_first_shipped(op: type[Operator]) -> type[Operator]:
    changed = {
        name: value
        for name, value in class_extras_of(op).first_declarations().items()
        if value != getattr(op, name, value)
    }
    return type(op.__name__, (op,), {"__module__": op.__module__, **changed}) if changed else op


def within_limits(op: type[Operator], first: type[Operator], scope: Scope, cases: list[Cells]) -> list[Cells]:
    """`cases` were drawn for `first`. Each that `op` does not allow is replaced by the nearest one."""
    if first is op:
        return cases
    names = {cells["case_name"] for cells in cases}
    kept = []
    for cells in cases:
        usual = WORLD_SIZES[:1] if cells["world_size"] else WORLD_SIZES
        counts = [ranks for ranks in usual if scope.allows(legal(first, cells, ranks))]
        names.discard(cells["case_name"])
        kept.append(
            next(
                each
                for each in _nearest(op, cells)
                if each["case_name"] not in names and all(scope.allows(legal(op, each, n)) for n in counts)
            )
        )
        names.add(kept[-1]["case_name"])
    return kept


def lost_triggers(op: type[Operator], scope: Scope, cases: list[Cells]) -> Iterator[Cells]:
    """Cases that cross an option's value with a kind of data, where a replaced row was the only one to."""

    def crossings(cells: Cells) -> set[object]:
        operator = legal(op, cells, WORLD_SIZES[0])
        assert operator is not None
        return {(operator.data, name, operator.point()[name]) for name in op.options}

    seen = set().union(*map(crossings, cases))
    for cells in Triggers(op, scope, cases).small():
        if not (found := crossings(cells)) <= seen:
            seen |= found
            yield cells


def _nearest(op: type[Operator], cells: Cells) -> Iterator[Cells]:
    """The case itself, and then ones with another option or size. They keep its seed, data and ranges."""
    yield cells
    operator = legal(op, cells, WORLD_SIZES[0])
    assert operator is not None
    point = {**operator.point(), "ranks": cells["world_size"]}
    before, options, sizes = cells_of(op, point), _other_options(op, point), _other_sizes(op, point)
    switches = [each for each in options if all(len(op.options[name]) <= 2 for name in each)]
    rounded = [each for each in sizes if all(each[name] > point[name] for name in each)]
    both = ({**option, **size} for option, size in product(options, rounded))
    for change in (*rounded, *switches, *options, *both, *sizes):
        after = cells_of(op, {**point, **change})
        new = cells | {name: value for name, value in after.items() if value != before.get(name)}
        if found := legal(op, new, WORLD_SIZES[0]):
            name = str(cells["case_name"]).replace(label_of(op, point), label_of(op, found.point()))
            yield new | {"case_name": name}


def _other_options(op: type[Operator], point: Point) -> list[Point]:
    """Of each option, the values whose names are most like the present one come first."""
    changes: list[Point] = []
    for name, values in op.options.items():
        likeness = {value: SequenceMatcher(None, str(point[name]), str(value)).ratio() for value in values}
        changes += [
            {name: value}
            for value in sorted(values, key=lambda each: -likeness[each])
            if value != point[name]
        ]
    return changes


def _other_sizes(op: type[Operator], point: Point) -> list[Point]:
    """Each size rounded up, and then each one smaller."""
    lengths = [(name, point[name] + -point[name] % step) for name, step in product(op.sizes, _MULTIPLES)]
    lengths += [(name, point[name] // part // 128 * 128) for part, name in product(_DIVISORS, op.sizes)]
    return [{name: length} for name, length in dict.fromkeys(lengths) if length not in (0, point[name])]
