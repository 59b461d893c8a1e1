"""Finds the fewest ranks, smallest sizes and plainest options with which a case still fails."""

from collections.abc import Callable, Iterator
from itertools import takewhile

from mc2_harness.cases.case import Case
from mc2_harness.engine.config import CELL_FLAGS
from mc2_harness.op_interface.limits import Target
from mc2_harness.op_interface.objections import objections
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import layout_of
from mc2_harness.op_interface.points import WORLD_SIZES, Cells, cells_of, legal
from mc2_harness.op_interface.space import Point
from mc2_harness.tools.generate.draws import landmarks

_CALLING_PATTERNS = ("stress", "weight_same", "subgroups")


class Search:
    """`row` and `operator` always hold the smallest failing case so far."""

    def __init__(self, row: Case, operator: Operator, fails_alike: Callable[[Operator, Case], bool]) -> None:
        self.row, self.operator = row, operator
        self._op, self._original = type(operator), operator
        self._given = row
        self._fails_alike = fails_alike
        self._point: Point = {**operator.point(), "ranks": operator.ranks}
        self._groups: Cells = {}
        if layout_of(operator).ep:
            self._groups = {"ep_size": operator.ep_size, "tp_size": operator.tp_size}
        cells = row.cells | row.overrides
        self._calls: Cells = {name: cells[name] for name in CELL_FLAGS if cells.get(name)}
        self._tried: set[str] = set()

    def run(self) -> None:
        """Calling patterns and sizes go first: they make later trials cheap. Other ranks cost a restart."""
        for name in _CALLING_PATTERNS:
            calls = self._calls
            self._calls = {each: value for each, value in calls.items() if each != name}
            if name in calls and not self._adopt({}):
                self._calls = calls
        before = None
        while self.row is not before:
            before = self.row
            for name in self._op.sizes:
                self._shrink_size(name)
            any(self._adopt({"ranks": ranks}, groups) for ranks, groups in self._fewer_ranks())
            for name, values in self._op.options.items():
                plainer = values[: values.index(self._point[name])] if self._point[name] in values else values
                any(self._adopt({name: value}) for value in plainer)

    def _shrink_size(self, name: str) -> None:
        """A fault may need a remainder as well as a length, so this climbs through landmarks, then halves."""
        size, ranks, current = self._op.sizes[name], self._point["ranks"], self._point[name]
        step = size.step(ranks)
        passing = size.least(ranks)
        for value in takewhile(lambda value: value < current, landmarks(size, ranks)):
            if self._adopt({name: value}):
                break
            passing = value
        while (steps := (self._point[name] - passing) // step) > 1:
            middle = passing + steps // 2 * step
            if not self._adopt({name: middle}):
                passing = middle

    def _fewer_ranks(self) -> Iterator[tuple[int, Cells]]:
        """Each number without EP and TP groups, and then with smaller ones if the case has any."""
        current = self.operator
        documented = {ranks for sizes in self._op.chips.values() for ranks in sizes} or {1, *WORLD_SIZES}
        for ranks in sorted(ranks for ranks in documented | {current.ranks} if ranks <= current.ranks):
            if ranks < current.ranks or self._groups:
                yield ranks, {}
            if ranks < current.ranks and self._groups:
                for tp in (tp for tp in range(1, (current.tp_size or 1) + 1) if ranks % tp == 0):
                    yield ranks, {"ep_size": ranks // tp, "tp_size": tp}

    def _adopt(self, changes: Point, groups: Cells | None = None) -> bool:
        point, groups = {**self._point, **changes}, self._groups if groups is None else groups
        cells = self._with_own_data(groups | cells_of(self._op, point))
        row = Case.of(cells)
        if row.fingerprint in self._tried:
            return False
        self._tried.add(row.fingerprint)
        operator = legal(self._op, cells, point["ranks"])
        # A report is of no use if shrinking took it outside the documented limits.
        if operator is None or _broken_limits(operator) > _broken_limits(self.operator):
            return False
        if not self._fails_alike(operator, row):
            return False
        self.row, self.operator, self._point, self._groups = row, operator, point, groups
        return True

    def _with_own_data(self, cells: Cells) -> Cells:
        """With the name, seed, data and ranges of the row that was given."""
        given = self._given.cells
        kept: Cells = {name: given.get(name) for name in ("seed", "graph_type")} | self._calls
        for name in self._op.model_fields:
            if "range" in name and given.get(name) is not None:
                kept[name] = given[name]
                own, usual = getattr(self._original, name), cells.get(name)
                if isinstance(usual, list) and len(usual) > len(own):
                    kept[name] = [*own, *usual[len(own) :]]
        return {"case_name": self._given.name, **cells, **kept}


def _broken_limits(operator: Operator) -> int:
    return len(objections(operator, Target()))
