"""Cases that hold what real bugs need: each kind of data in each mode, and shapes with their own paths."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import cycle, islice, product
from math import ceil, prod

from mc2_harness.op_interface.extras import class_extras_of
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import placed
from mc2_harness.op_interface.points import (
    WORLD_SIZES,
    Cells,
    case_name,
    cells_of,
    fixes_ranks,
    label_of,
    legal,
)
from mc2_harness.op_interface.space import Point
from mc2_harness.op_interface.tracing import trace_on, traits_of
from mc2_harness.tensors.specs import Role
from mc2_harness.tools.generate.axes import Axis, axes_of
from mc2_harness.tools.generate.scope import Scope
from mc2_harness.verdict.huge import HUGE_ELEMENTS

Lengths = Mapping[Axis, int]

TALL_ROWS = (1 << 14, 1 << 15, 1 << 16)
# Each K ends in a part of an MX block, and in a part of a tile of 128.
_SMALL = (
    {Axis.ROWS: 33, Axis.DEPTH: 296, Axis.COLUMNS: 72},
    {Axis.ROWS: 17, Axis.DEPTH: 424, Axis.COLUMNS: 129},
    {Axis.ROWS: 40, Axis.DEPTH: 311, Axis.COLUMNS: 40},
)
# With any tile up to 512, K's whole tiles fill a pipeline of 2, 3 or 4 stages, and a tail is left.
_ONE_ROW = {Axis.ROWS: 1, Axis.DEPTH: 6144 + 40, Axis.COLUMNS: 24}
_THIN = {Axis.ROWS: 33, Axis.DEPTH: 40, Axis.COLUMNS: 8}
_HUGE = {
    "output": {Axis.ROWS: 33, Axis.DEPTH: 40, Axis.COLUMNS: 8192},
    "input": {Axis.ROWS: 33, Axis.DEPTH: 8192, Axis.COLUMNS: 8},
    "weight": {Axis.ROWS: 1, Axis.DEPTH: 33 * 1024, Axis.COLUMNS: 65472},
}
_OTHER_LENGTH = 3
# A trigger keeps its lengths, and an operator fits only its other sizes to them.
_ANY_BUDGET = 2.0**60
# The rows that an operator gathers are counted in a run of the default size.
_USUAL_RANKS = 8
# `edges` draws some exponents once for each case.
_FEWEST_EDGE_CASES = 4
# So that more than a few elements lie past a threshold.
_PAST = 1 + 1 / 128
# Times as many rows, and a multiple of how many. Per-block scales need whole blocks of rows.
_LONGER = ((1, 1), (2, 1), (8, 1), (64, 1), (1, 128))


class Triggers:
    """It takes its options from cases that are known to be legal, and gives them other sizes and data."""

    def __init__(self, op: type[Operator], scope: Scope, known: Sequence[Cells], seed: int = 0) -> None:
        self._op, self._scope, self._seed = op, scope, seed
        self._axes = axes_of(op)
        points = [each.point() for cells in known if (each := legal(op, cells, WORLD_SIZES[0]))]
        options = [{name: point[name] for name in op.options} for point in points]
        self._options = [each for each in options if all(each[name] in op.options[name] for name in each)]

    def small(self) -> Iterator[Cells]:
        """Each value of each option with each kind of data. `normal` goes with one row and a long K."""
        no_batch = {name: self._op.options[name][0] for name in self._axes.batch_options}
        wanted = [(options, lengths, "edges") for options, lengths in zip(self._for_edges(), cycle(_SMALL))]
        wanted += [(options, _SMALL[0], "outliers") for options in self.covering(1)]
        wanted += [({**options, **no_batch}, _ONE_ROW, "normal") for options in self.covering(2, no_batch)]
        for options, lengths, data in wanted:
            if cells := self.sized(options, lengths, data) or self.sized(options, _SMALL[0], data):
                yield cells

    def tall(self, affordable: bool = True) -> Iterator[Cells]:
        """Those within the scope's budget for tall cases, or else the others."""
        return (cells for operator, cells in self._tall if self._scope.affords_tall(operator) == affordable)

    def huge(self) -> Iterator[Cells]:
        """An output, an input and a weight of more than 2^31 elements, each on few ranks."""
        has_matmul, ranks = bool(self._axes.named(Axis.DEPTH)), self._few_ranks()
        measures = {"output": _output_elements, "input": _largest_input}
        # A routing that loads one rank alone needs the least memory.
        settings = [self._plainest]
        settings += [{**self._plainest, "routing": each} for each in self._op.options.get("routing", ())]
        for what in measures if has_matmul or len(self._axes.named(Axis.ROWS)) > 1 else ["output"]:
            lengths = _HUGE[what if has_matmul else "output"]
            tries = (self._grown(each, lengths, ranks, HUGE_ELEMENTS, measures[what]) for each in settings)
            if found := min(filter(None, tries), key=lambda each: _huge_outputs(each[0]), default=None):
                yield self._named(*found, f"huge_{what}")
        found = self._first_legal(self._plainest, _HUGE["weight"], ranks) if has_matmul else None
        if found and _largest_input(found[0]) > HUGE_ELEMENTS:
            yield self._named(*found, "huge_weight")

    def covering(self, turn: int, but: Mapping[str, object] | None = None) -> list[Point]:
        """A few settings of the options that hold every value. Another `turn` combines them differently."""
        start = turn * len(self._options) // 4
        rest = [*self._options[start:], *self._options[:start]]
        left_out = {*(but or {}), *class_extras_of(self._op).traffic_options}
        missing = {item for options in rest for item in options.items() if item[0] not in left_out}
        chosen: list[Point] = []
        while missing or (rest and not chosen):
            # An option with many values decides how many settings are needed, so it counts most.
            best = max(
                rest,
                key=lambda options: sum(
                    len(self._op.options[name]) ** 2 for name, _ in missing & options.items()
                ),
            )
            missing -= best.items()
            chosen.append(best)
        return chosen

    def sized(self, options: Point, lengths: Lengths, data: str) -> Cells | None:
        """The legal case nearest to these lengths, if it is within the budget."""
        tries = (self._first_legal(options, lengths, [count], fit=True) for count in self._ranks_for(options))
        # An option may need more ranks to take effect, as tp=4 does.
        found = max(
            filter(None, tries), key=lambda each: options.items() <= each[0].point().items(), default=None
        )
        # Where ranks share out the rows, a case is largest in the smallest run.
        on_few = found and legal(self._op, found[1], WORLD_SIZES[0])
        if not (found and on_few and self._scope.affords(found[0]) and self._scope.affords(on_few)):
            return None
        cells = found[1] | {"data": data}
        if legal(self._op, cells, found[0].ranks):
            return self._named(found[0], cells, data)
        # The first option is the mode. If it cannot take this data, the other options still meet it.
        plainer = {**options, **dict(islice(self._plainest.items(), 1))}
        return None if plainer == options else self.sized(plainer, lengths, data)

    def with_rows(self, options: Point, lengths: Lengths, rows: int) -> tuple[Operator, Cells] | None:
        """A case with more than so many rows."""

        def placed_for(operator: Operator) -> Operator:
            return (
                operator if fixed else placed(operator.model_copy(update={"world_size": None}), _USUAL_RANKS)
            )

        ranks = self._ranks_for(options)
        fixed = None not in ranks
        found = self._grown(options, lengths, ranks, rows, lambda each: _most_rows(placed_for(each)))
        return found and (placed_for(found[0]), self._named(*found, "tall"))

    @cached_property
    def _tall(self) -> list[tuple[Operator, Cells]]:
        # The tallest has the plainest options, because those cost the least.
        options = cycle([self._plainest, *self.covering(3)])
        found = [self._tall_case(next(options), rows) for rows in reversed(TALL_ROWS)]
        found = [*reversed(found), *(self._tall_case(each, TALL_ROWS[-1]) for each in self._for_row_inputs())]
        return list(filter(None, found))

    def _for_row_inputs(self) -> Iterator[Point]:
        """Options that bring the inputs with a value for each row, since each has an index of its own."""
        seen = self._row_inputs(self._plainest)
        candidates = [(self._row_inputs(options), options) for options in self.covering(3)]
        while candidates := [each for each in candidates if each[0] - seen]:
            inputs, options = max(candidates, key=lambda each: len(each[0] - seen))
            seen |= inputs
            yield options

    def _row_inputs(self, options: Point) -> set[object]:
        """The inputs that grow with the rows. A scale counts again for each size of block."""
        ranks = self._ranks_for(options)
        pair = [self._first_legal(options, {**_THIN, Axis.ROWS: rows}, ranks) for rows in (256, 512)]
        if not (pair[0] and pair[1]):
            return set()
        shapes = {spec.name: spec.shape for spec in pair[0][0].inputs(0)}
        grown = (spec for spec in pair[1][0].inputs(0) if spec.shape != shapes.get(spec.name))
        return {(spec.name, spec.block) for spec in grown}

    def _tall_case(self, options: Point, rows: int) -> tuple[Operator, Cells] | None:
        """Where ranks share out the experts, a row is larger in a smaller run. It must fit in each."""
        for each in (options, self._plainest):
            found = self.with_rows(each, _THIN, rows)
            if not (found and self._scope.affords_tall(found[0])):
                return found
            if self._scope.for_tall.fits(self._op, found[1], WORLD_SIZES):
                return found
        return None

    def _ranks_for(self, options: Point) -> Sequence[int | None]:
        is_fixed = self._scope.world_size or fixes_ranks(self._op, options)
        return self._few_ranks() if is_fixed else [None]

    def _for_edges(self) -> list[Point]:
        options = self.covering(0)
        return (options + self.covering(3) * _FEWEST_EDGE_CASES)[: max(len(options), _FEWEST_EDGE_CASES)]

    @cached_property
    def _plainest(self) -> Point:
        """As near to the first value of each option as the scope's chips allow."""
        first = {name: values[0] for name, values in self._op.options.items()}
        for options in (first, *({**each, **_switches(first)} for each in self._options)):
            if self._first_legal(options, _THIN, self._few_ranks()):
                return options
        return self._options[0] if self._options else first

    def _few_ranks(self) -> Sequence[int]:
        return [self._scope.world_size] if self._scope.world_size else WORLD_SIZES

    def _grown(
        self,
        options: Point,
        lengths: Lengths,
        ranks: Sequence[int | None],
        target: int,
        measure: Callable[[Operator], int],
    ) -> tuple[Operator, Cells] | None:
        """Lengthens the last size that counts rows and has an effect, until the measure passes the target."""
        for name in reversed(self._axes.named(Axis.ROWS)):
            found, reached = self._first_legal(options, lengths, ranks), -1
            while found and reached != (reached := measure(found[0])):
                if reached > target * _PAST:
                    return found
                length = ceil(found[0].point()[name] * target * _PAST * _PAST / max(reached, 1))
                found = self._first_legal({**options, name: length}, lengths, ranks)
        return None

    def _first_legal(
        self, given: Point, lengths: Lengths, ranks: Sequence[int | None], fit: bool = False
    ) -> tuple[Operator, Cells] | None:
        """Tries more rows, and lengths that are multiples of 64. None among `ranks` means any number."""
        op, scope = self._op, self._scope
        batches = self._axes.named(Axis.ROWS)[:-1] if self._axes.named(Axis.DEPTH) else []
        for count, (times, block), multiple in product(ranks, _LONGER, (1, 64)):
            widest = count or WORLD_SIZES[-1]
            point = {**given, "ranks": count}
            for name, axis in self._axes.sizes.items():
                size, length = op.sizes[name], given.get(name) or lengths.get(axis, _OTHER_LENGTH)
                if name in batches and name not in given:
                    length = min(length, _OTHER_LENGTH)
                elif axis is Axis.ROWS:
                    length = ceil(length * times / block) * block
                elif axis is not Axis.OTHER:
                    length += -length % multiple
                length += -length % size.step(widest)
                point[name] = min(max(length, size.least(widest)), size.most(widest))
            # Where the least legal case nearly fills the budget, a small trigger's lengths give way too.
            is_tight = fit and class_extras_of(op).least_budget_mb >= scope.budget_mb
            budget = scope.budget_bytes(op) if is_tight else _ANY_BUDGET
            point = {**class_extras_of(op).fitted({**point, "ranks": widest}, budget), "ranks": count}
            draw = zlib.crc32(f"{self._seed} {sorted(point.items())}".encode())
            cells = {"seed": draw % 10_000, "graph_type": 1 + draw // 10_000 % 2, **cells_of(op, point)}
            operator = legal(op, cells, widest)
            if not (operator and scope.allows(operator) and scope.takes(operator, any_ranks=not count)):
                continue
            if count or scope.allows(legal(op, cells, WORLD_SIZES[0])):
                return operator, cells
        return None

    def _named(self, operator: Operator, cells: Cells, purpose: str) -> Cells:
        return {
            "case_name": case_name(self._op, f"{purpose}_{label_of(self._op, operator.point())}"),
            **cells,
        }


def _switches(options: Point) -> Point:
    return {name: value for name, value in options.items() if not isinstance(value, str)}


def _output_elements(operator: Operator) -> int:
    return traits_of(operator).workload.output_elements


def _huge_outputs(operator: Operator) -> float:
    """How many huge outputs all ranks hold together."""
    elements = sum(trace_on(operator, rank)[1].output_elements for rank in range(operator.ranks))
    return round(elements / HUGE_ELEMENTS, 1)


def _largest_input(operator: Operator) -> int:
    return max((prod(spec.shape) for spec in operator.inputs(0)), default=0)


def _most_rows(operator: Operator) -> int:
    """Of the first input, or of the output."""
    specs = [spec for spec in operator.inputs(0) if spec.role in (Role.LEFT, Role.RIGHT, Role.DATA)]
    width = next((spec for spec in specs if spec.role is Role.RIGHT), specs[0]).shape[-1]
    return max(prod(specs[0].shape[:-1]), _output_elements(operator) // max(width, 1))
