"""The small cases that the selftest seeds its faults in."""

from collections.abc import Iterator

from mc2_harness.cases.case import Case
from mc2_harness.op_interface.extras import class_extras_of
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.points import Cells, cells_of, label_of, legal, modest_point
from mc2_harness.op_interface.space import Point
from mc2_harness.tensors.specs import Role

# Positive data lets sums grow, and the last range is subnormal in fp16.
RANGES = ((0, 1), (0, 10), (-0.001, 0.001))


def subjects(
    op: type[Operator], ranks: int, thorough: bool, on_cpu: bool = False
) -> Iterator[tuple[Operator, Case]]:
    """The plainest case and one with options; if thorough, every value of every option, range and M = 1."""
    points = _points(op, ranks, on_cpu)
    for cells in _thorough(op, ranks, points) if thorough else (_cells(op, point) for point in points[:2]):
        if operator := legal(op, cells, ranks):
            yield operator, Case.of(cells)


def _thorough(op: type[Operator], ranks: int, points: list[Point]) -> Iterator[Cells]:
    yield from (_cells(op, point) for point in points)
    if "dtype" in op.options:
        yield _cells(op, {**points[1], "dtype": "fp32"})
    for point in points[:2]:
        cells = _cells(op, point)
        lists = {name: value for name, value in cells.items() if "range" in name and isinstance(value, list)}
        # Quantised inputs have ranges that suit their scales.
        for bounds in RANGES if "dtype" in op.options and _is_unquantised(op, cells, ranks) else ():
            ranged = {name: [bounds] * len(value) for name, value in lists.items()}
            yield cells | ranged | {"case_name": f"{cells['case_name']} in {bounds}"}
        if "m" in op.sizes:
            yield _cells(op, {**point, "m": op.sizes["m"].least(ranks), "batch": None})


def _is_unquantised(op: type[Operator], cells: Cells, ranks: int) -> bool:
    operator = legal(op, cells, ranks)
    return operator is not None and all(spec.role is not Role.SCALE for spec in operator.inputs(0))


def _points(op: type[Operator], ranks: int, on_cpu: bool) -> list[Point]:
    plain = {**modest_point(op, ranks), **(class_extras_of(op).cpu_selftest_sizes if on_cpu else {})}
    return [
        {**plain, **{name: values[turn % len(values)] for name, values in op.options.items()}}
        for turn in range(max([2, *map(len, op.options.values())]))
    ]


def _cells(op: type[Operator], point: Point) -> Cells:
    return {"case_name": label_of(op, point), **cells_of(op, point)}
