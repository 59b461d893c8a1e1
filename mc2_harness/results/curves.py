"""Finds the timed cases that differ in one size, and the size from which the fused kernel wins."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import NamedTuple

from mc2_harness.results.files import printable
from mc2_harness.results.record import CaseRecord, Status
from mc2_harness.results.timing import Change, Figures
from mc2_harness.results.timing_statistics import figures_of
from mc2_harness.results.wording import counted, name_values

TIMED = FASTER, SLOWER, UNCLEAR = "faster", "slower", "no clear difference"
_MOST_DESCRIBED = 20
# In a grid, a line with fewer sizes is no curve if its cases are on longer ones.
_FEWEST_SIZES_IN_A_GRID = 4


def outcome_of(figures: Figures) -> str:
    """The fused kernel wins or loses only if the whole interval of its speed-up says so."""
    return FASTER if figures.speed_up.low > 1 else SLOWER if figures.speed_up.high < 1 else UNCLEAR


class CurvePoint(NamedTuple):
    size: int
    record: CaseRecord
    figures: Figures | None
    baseline: Figures | None

    @property
    def outcome(self) -> str:
        if self.figures:
            return outcome_of(self.figures)
        return "no valid timing" if self.record.status is Status.PASS else self.record.status.value


@dataclass(frozen=True)
class Crossover:
    axis: str
    # By size, in rising order.
    outcomes: dict[int, str]

    @classmethod
    def of(cls, axis: str, points: Iterable[tuple[int, str]]) -> "Crossover":
        """Several cases of one size must agree."""
        found = defaultdict(set)
        for size, outcome in points:
            found[size].add(outcome)
        timed = {size: found[size] & {*TIMED} or {min(found[size])} for size in sorted(found)}
        return cls(axis, {size: min(each) if len(each) == 1 else UNCLEAR for size, each in timed.items()})

    @property
    def size(self) -> int | None:
        """The least size from which the fused kernel is faster at every size that was timed."""
        return min(takewhile(lambda size: self.outcomes[size] == FASTER, reversed(self._timed)), default=None)

    @property
    def answer(self) -> str:
        if not self._timed:
            return "no size has a valid timing"
        if self.size is None:
            wins = FASTER in self.outcomes.values()
            return f"no crossover: fused {'does not stay' if wins else 'is never clearly'} faster"
        start = f"from {self.axis}={self.size}"
        if gaps := self._spans(above=True):
            return f"fused is faster {start}, but {' and '.join(gaps)}"
        return f"fused is faster {'at every timed size, ' * (self.size == self._timed[0])}{start}"

    @property
    def remarks(self) -> list[str]:
        """What happens at the sizes that the answer does not cover."""
        return self._spans(above=False)

    def _spans(self, above: bool) -> list[str]:
        """The outcomes on one side of the crossover, but for the wins that make it."""
        spans, start = defaultdict(list), self.size
        for outcome, group in groupby(self.outcomes, self.outcomes.__getitem__):
            first, *others = group
            if (start is not None and first >= start) == above and not (above and outcome == FASTER):
                spans[outcome].append(f"{first} to {others[-1]}" if others else str(first))
        return [f"{outcome} at {self.axis}={', '.join(texts)}" for outcome, texts in spans.items()]

    def __str__(self) -> str:
        return "; ".join([self.answer, *self.remarks])

    @property
    def _timed(self) -> list[int]:
        return [size for size, outcome in self.outcomes.items() if outcome in TIMED]


@dataclass(frozen=True)
class Curve:
    axis: str
    # In rising order of size.
    points: list[CurvePoint]

    @property
    def conditions(self) -> str:
        """What its cases share, beside their operator."""
        record = self.points[0].record
        sizes = {name: size for name, size in record.form.sizes.items() if name != self.axis}
        options = {name: value for name, value in record.form.options.items() if name != "dtype"}
        words = [name_values(sizes), *record.form.dtypes, name_values(options)]
        return f"{' '.join(filter(None, words))}, {counted(record.world_size, 'rank')}"

    @property
    def crossover(self) -> Crossover:
        return Crossover.of(self.axis, ((point.size, point.outcome) for point in self.points))

    @property
    def baseline_crossover(self) -> Crossover | None:
        points = [(point.size, outcome_of(point.baseline)) for point in self.points if point.baseline]
        return Crossover.of(self.axis, points) if points else None

    @property
    def has_moved(self) -> bool:
        return (baseline := self.baseline_crossover) is not None and baseline.size != self.crossover.size


def curves_of(cases: Iterable[tuple[CaseRecord, Change | None]]) -> list[Curve]:
    """Of one device and chip. A grid may give curves along each of its sizes."""
    lines = defaultdict(list)
    for record, change in cases:
        if record.purpose == "performance":
            figures = figures_of(timing) if (timing := record.valid_timing) else None
            for axis, size in record.form.sizes.items():
                point = CurvePoint(size, record, figures, change.baseline if change else None)
                lines[axis, _all_but(axis, record)].append(point)
    candidates = [
        Curve(axis, sorted(points, key=lambda point: point.size))
        for (axis, _), points in lines.items()
        if _sizes(points) > 1 and any(point.figures for point in points)
    ]
    drawn: set[int] = set()
    kept = set()
    for curve in sorted(candidates, key=lambda curve: (-_sizes(curve.points), _place_of_axis(curve))):
        records = {id(point.record) for point in curve.points}
        if _sizes(curve.points) >= _FEWEST_SIZES_IN_A_GRID or not records <= drawn:
            drawn |= records
            kept.add(id(curve))
    return sorted((curve for curve in candidates if id(curve) in kept), key=_place_of_axis)


def describe_curves(curves: Sequence[Curve]) -> Iterator[str]:
    for curve in curves[:_MOST_DESCRIBED]:
        yield printable(f"curve over {curve.axis}: {curve.points[0].record.op}  {curve.conditions}")
        yield f"      {curve.crossover}"
        if baseline := curve.baseline_crossover:
            yield f"      in the baseline: {baseline}"
    if len(curves) > _MOST_DESCRIBED:
        yield f"{counted(len(curves) - _MOST_DESCRIBED, 'more curve')}: see the page of `mc2-test report`"


def _all_but(axis: str, record: CaseRecord) -> tuple[object, ...]:
    form = record.form
    sizes = tuple((name, size) for name, size in form.sizes.items() if name != axis)
    return record.op, record.world_size, sizes, tuple(form.options.items()), tuple(form.dtypes)


def _sizes(points: Iterable[CurvePoint]) -> int:
    return len({point.size for point in points})


def _place_of_axis(curve: Curve) -> int:
    return list(curve.points[0].record.form.sizes).index(curve.axis)
