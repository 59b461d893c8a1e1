"""Draws legal cases from an operator's declarations: all pairs of options, and awkward sizes."""

import random
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, combinations, cycle, islice, product, zip_longest
from typing import TypeVar

from mc2_harness.cases.values import DATA_KINDS
from mc2_harness.errors import InputError
from mc2_harness.op_interface.extras import class_extras_of
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.points import (
    WORLD_SIZES,
    Cells,
    case_name,
    cells_of,
    fixes_ranks,
    label_of,
    legal,
)
from mc2_harness.op_interface.space import Point, Size
from mc2_harness.tensors.specs import Role
from mc2_harness.tools.generate.scope import Scope
from mc2_harness.tools.generate.triggers import Triggers

_T = TypeVar("_T")

TILES = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
PRIMES = (2, 3, 5, 13, 47, 97, 193, 331, 601, 769, 1543, 3079)
# A documented limit above this only says that the size is an int32.
LARGEST_LIMIT = 1 << 17
# Each takes the place of (-1,1) where no input is quantised. Other ranges are chosen to suit their scales.
RANGES = ((-1, 1), (-1, 1), (0, 1), (-4, 4), (-0.1, 0.1), (-1, 3))
_UNQUANTISED = ("fp16", "bf16", "fp32")
# A pair of options counts as illegal after this many draws.
_TRIES = 60
_RIVALS = 4
# After so many failed draws, every option that is free has its plainest value.
_PLAINER_STEPS = 12
_TRIES_FOR_ANY = 400


def generate(op: type[Operator], count: int, scope: Scope, seed: int = 0) -> list[Cells]:
    return named_apart(islice(generated(op, scope, seed), count))


def generated(op: type[Operator], scope: Scope, seed: int = 0) -> Iterator[Cells]:
    """Pairs of options and each size's limits alternate with the triggers. Then come cases at random."""
    draws = Draws(op, scope, seed)
    pairs = draws.pairs()
    first = draws.every_value(pairs)
    triggers = Triggers(op, scope, first, seed)
    by_turns = zip_longest(chain(first, pairs, draws.limits()), chain(triggers.tall(), triggers.small()))
    yield from filter(None, chain.from_iterable(by_turns))
    for cells, data in zip(draws.endless(), cycle(DATA_KINDS)):
        yield cells | {"data": data} if legal(op, cells | {"data": data}, WORLD_SIZES[-1]) else cells


def named_apart(cases: Iterable[Cells]) -> list[Cells]:
    uses: Counter[object] = Counter()
    renamed = []
    for case in cases:
        name = case["case_name"]
        uses[name] += 1
        renamed.append(case if uses[name] == 1 else case | {"case_name": f"{name}_{uses[name]}"})
    return renamed


@cache
def landmarks(size: Size, ranks: int) -> list[int]:
    """The legal values nearest to each tile edge and prime, in ascending order."""
    step, least, most = size.step(ranks), size.least(ranks), size.most(ranks)
    values = {(tile // step + offset) * step for tile in TILES for offset in (-1, 0, 1)}
    values |= {prime * step for prime in PRIMES if prime * step < TILES[-1]} | {least + step}
    return sorted({least, *(value for value in values if least <= value <= most)})


class Draws:
    """The same operator, scope and seed give the same cases on every version of Python."""

    def __init__(self, op: type[Operator], scope: Scope, seed: int = 0) -> None:
        self._op, self._scope = op, scope
        self._random = random.Random(seed << 32 | zlib.crc32(op.name.encode()))
        self._for_other_chips: list[Point] = []
        self._has_every_value = False

    def pairs(self) -> Iterator[Cells]:
        """Cases that between them hold every legal pair of option values. The first hold every value."""
        settings = [[(name, value) for value in values] for name, values in self._op.options.items()]
        pairs = [frozenset(pair) for both in combinations(settings, 2) for pair in product(*both)]
        pairs.sort(key=lambda _: self._random.random())
        values = [frozenset([one]) for each in sorted(settings, key=len, reverse=True) for one in each]
        missing = dict.fromkeys(values + pairs)

        def gain(options: Point) -> int:
            return sum(frozenset(pair) in missing for pair in combinations(options.items(), 2))

        while missing:
            wanted = next(iter(missing))
            if found := self._search(dict(wanted), _TRIES, gain):
                point, cells = found
                missing = {goal: None for goal in missing if not goal <= point.items()}
                self._has_every_value = all(len(goal) > 1 for goal in missing)
                yield cells
            else:
                missing = {goal: None for goal in missing if not wanted <= goal}

    def every_value(self, pairs: Iterator[Cells]) -> list[Cells]:
        """Takes as many cases from `pairs` as it needs to hold every legal value of every option."""
        taken: list[Cells] = []
        for cells in pairs:
            taken.append(cells)
            if self._has_every_value:
                break
        return taken or [next(self.endless())]

    def limits(self) -> Iterator[Cells]:
        """Each size at its lowest and at its highest, as far as the budget allows."""
        ranks = self._scope.world_size or WORLD_SIZES[-1]
        for name, size in self._op.sizes.items():
            for value in (size.low and size.least(ranks), size.most(ranks)):
                if value <= LARGEST_LIMIT and (found := self._search({name: value}, _TRIES)):
                    yield found[1]

    def endless(self) -> Iterator[Cells]:
        while found := self._search({}, _TRIES_FOR_ANY):
            yield found[1]
        scope = self._scope
        ranks = f" on {scope.world_size} ranks" if scope.world_size else ""
        chips = " or ".join(scope.chips or self._op.chips) or "any chip"
        chips += f" with CANN {scope.cann}" if scope.cann else ""
        raise InputError(
            f"found no legal case of {self._op.name} for {chips}{ranks} in {scope.budget_mb:g} MB"
        )

    def _search(
        self, wanted: Point, tries: int, gain: Callable[[Point], int] = lambda _: 0
    ) -> tuple[Point, Cells] | None:
        for attempt in range(tries):
            rivals = [
                {**{name: self._pick(values) for name, values in self._op.options.items()}, **wanted}
                for _ in range(_RIVALS)
            ]
            # Illegal pairs stay missing, and would win every time.
            given = self._pick([rivals[0], max(rivals, key=gain)])
            if class_extras_of(self._op).has_exclusive_options:
                plain = (name for name in self._op.options if self._pick(range(_PLAINER_STEPS)) < attempt)
                given = {**given, **{name: self._op.options[name][0] for name in plain}, **wanted}
            if given not in self._for_other_chips and (drawn := self._draw(given)):
                return drawn
        return None

    def _draw(self, given: Point) -> tuple[Point, Cells] | None:
        op, scope = self._op, self._scope
        ranks = scope.world_size or (self._pick(WORLD_SIZES[:-1]) if fixes_ranks(op, given) else None)
        widest = ranks or WORLD_SIZES[-1]
        free = {name: landmarks(size, widest) for name, size in op.sizes.items() if name not in given}
        point = {**given, "ranks": ranks, **{name: self._pick(values) for name, values in free.items()}}
        point = {
            **class_extras_of(op).fitted({**point, "ranks": widest}, scope.budget_bytes(op)),
            "ranks": ranks,
        }
        if not given.items() <= point.items():
            return None
        # The seed may decide the routing, and with it whether a case is legal.
        extras: Cells = {"seed": self._pick(range(10_000)), "graph_type": self._pick((1, 2))}
        while operator := legal(op, cells := extras | cells_of(op, point), widest):
            if not scope.takes(operator, any_ranks=True):
                # Only if the options are the cause, and not the sizes.
                smallest = legal(op, extras | cells_of(op, {**given, "ranks": ranks}), widest)
                if not (smallest and scope.takes(smallest, any_ranks=True)):
                    self._for_other_chips.append(given)
                break
            if ranks and not scope.takes(operator):
                break
            if scope.affords(operator):
                others = [] if cells["world_size"] else WORLD_SIZES[:-1]
                fits = scope.allows(operator) and scope.fits(op, cells, others)
                return (point, self._finished(operator, cells)) if fits else None
            smaller = {name: [each for each in free[name] if each < point[name]] for name in free}
            largest = max(smaller, key=lambda name: len(smaller[name]), default=None)
            if largest is None or not smaller[largest]:
                break
            point[largest] = self._pick(smaller[largest][-8:])
        return None

    def _finished(self, operator: Operator, cells: Cells) -> Cells:
        label = label_of(self._op, operator.point())
        if all(spec.format.name in _UNQUANTISED or spec.role is Role.INDEX for spec in operator.inputs(0)):
            cells |= {name: self._varied(value) for name, value in cells.items() if "range" in name}
        return {"case_name": case_name(self._op, label), **cells}

    def _varied(self, ranges: object) -> object:
        if isinstance(ranges, list):
            return [self._varied(entry) for entry in ranges]
        return self._pick(RANGES) if ranges == (-1, 1) else ranges

    def _pick(self, values: Sequence[_T]) -> _T:
        # Of the random module, Python promises to keep only this method's sequence.
        return values[int(self._random.random() * len(values))]
