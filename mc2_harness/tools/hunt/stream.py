"""The cases of a hunt, in an order that depends on the seed alone."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import TypeVar

from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.points import Cells, legal
from mc2_harness.tools.generate.axes import Axis
from mc2_harness.tools.generate.draws import PRIMES, TILES, Draws
from mc2_harness.tools.generate.scope import TALL_CASE_MB, Scope
from mc2_harness.tools.generate.triggers import TALL_ROWS, Lengths, Triggers

_T = TypeVar("_T")

_SMALL_CASE_MB = 0.5
_LARGE_CASE_MB = 8
_DATA = ("uniform", "normal", "outliers", "edges", "edges")
_STRESS_CALLS = 8
_PATTERNS: Sequence[Cells] = ({}, {}, {}, {}, {}, {}, {"stress": _STRESS_CALLS}, {"weight_same": 1})
_AWKWARD = sorted({1, *PRIMES, *(tile + offset for tile in TILES for offset in (-1, 0, 1))})
# Of experts or groups. Kernels have had limits at 16 and 32.
_COUNTS = (1, 2, 2, 3, 4, 5, 8, 16, 17, 32)
_TALL_SHARE = 0.03


class Stream:
    def __init__(
        self, op: type[Operator], ranks: int, chips: Sequence[str], seed: int, cann: str | None = None
    ) -> None:
        """Raises InputError if the operator has no legal case on these ranks."""
        scope = Scope(_SMALL_CASE_MB, ranks, chips, cann=cann)
        self._op, self._ranks, self._random = op, ranks, random.Random(seed)
        self._draws = Draws(op, scope, seed)
        self._pairs = self._draws.pairs()
        self._first = self._draws.every_value(self._pairs)
        roomy = replace(scope, budget_mb=_LARGE_CASE_MB, tall_budget_mb=TALL_CASE_MB)
        self._scope, self._triggers = roomy, Triggers(op, roomy, self._first, seed)

    def __iter__(self) -> Iterator[Cells]:
        """Triggers, pairs of options and cases at random take turns, so even a short hunt has all three."""
        small, tall = self._triggers.small(), self._triggers.tall()
        triggers = chain(islice(small, 4), tall, small)
        pairs = (
            self._with_data(cells, self._pick(_DATA))
            for cells in chain(self._first, self._pairs, self._draws.limits())
        )
        for turn in zip_longest(triggers, pairs, self.at_random()):
            for cells in filter(None, turn):
                yield cells | self._pick(_PATTERNS)

    def at_random(self) -> Iterator[Cells]:
        """Any options, shape and data, with no calling pattern."""
        others = self._draws.endless()
        while True:
            options = {name: self._pick(values) for name, values in self._op.options.items()}
            data = self._pick(_DATA)
            if self._random.random() < _TALL_SHARE:
                tall = self._triggers.with_rows(options, self._lengths(300, 300, 20), self._pick(TALL_ROWS))
                cells = tall[1] if tall and self._scope.affords_tall(tall[0]) else None
            else:
                cells = self._triggers.sized(options, self._shape(), data)
            yield self._with_data(cells or next(others), data)

    def _with_data(self, cells: Cells, data: str) -> Cells:
        """Some modes refuse some kinds of data."""
        changed = cells | {"data": data}
        return changed if legal(self._op, changed, self._ranks) else cells

    def _shape(self) -> Lengths:
        kind = self._random.random()
        if kind < 0.25:  # as in decoding
            long_k = self._pick(TILES[3:8]) * self._pick((3, 4, 6, 8, 12, 16)) + self._pick(_AWKWARD[:20])
            return {**self._lengths(1, 1, 130), Axis.ROWS: self._pick((1, 1, 1, 2, 4)), Axis.DEPTH: long_k}
        limits = (
            (130, 600, 130)
            if kind < 0.85
            else self._pick([(4097, 300, 40), (40, 300, 4097), (520, 1100, 770)])
        )
        return self._lengths(*limits)

    def _lengths(self, rows: int, depth: int, columns: int) -> Lengths:
        """Each is at most what is given."""
        limits = {Axis.ROWS: rows, Axis.DEPTH: depth, Axis.COLUMNS: columns}
        lengths = {
            axis: self._pick([each for each in _AWKWARD if each <= most]) for axis, most in limits.items()
        }
        return {**lengths, Axis.OTHER: self._pick(_COUNTS)}

    def _pick(self, values: Sequence[_T]) -> _T:
        return values[int(self._random.random() * len(values))]
