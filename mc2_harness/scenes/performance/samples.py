"""The samples of one case from all ranks and rounds, and the Timing that they make."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from mc2_harness.cases.cells import CellError, parse_cell
from mc2_harness.engine.planned import Planned
from mc2_harness.op_interface.extras import extras_of
from mc2_harness.results.performance_csv import INPUT_COLUMNS
from mc2_harness.results.record import Result, Status
from mc2_harness.results.timing import Measurement, SideName, Timing
from mc2_harness.results.timing_statistics import (
    FEWEST_PAIRS,
    Times,
    Work,
    is_settled,
    measurement,
    steadily_slow_rank,
)
from mc2_harness.scenes.performance.call_time import CallTime
from mc2_harness.scenes.performance.timer import Readings
from mc2_harness.scenes.performance.turns import Turn

FIRST_ROUND_PAIRS = 30
MOST_PAIRS = 2000

Side = Callable[[Turn], Readings]


def _fused(turn: Turn) -> Readings:
    return turn.fused


def _cascade(turn: Turn) -> Readings:
    return turn.cascade


@dataclass(eq=False)
class CaseSamples:
    case: Planned
    # The verdict, which gains the timing.
    result: Result
    budget_seconds: float
    # For each round, each rank's turn.
    rounds: list[Sequence[Turn]] = field(default_factory=list)
    is_over: bool = False

    @property
    def next_turn(self) -> dict[str, float]:
        """Each round doubles the samples: on an NPU a round costs seconds, however short it is."""
        pairs = min(max(FIRST_ROUND_PAIRS, self._pairs), MOST_PAIRS - self._pairs)
        return {"pairs": pairs, "seconds": self.budget_seconds - self._seconds, "is_first": not self.rounds}

    def add(self, turns: Sequence[Turn], chip: str | None) -> None:
        if not all(min(side(turn).samples_us) > 0 for turn in turns for side in (_fused, _cascade)):
            message = "the profile is empty for this case: it shows no device task during a call"
            self.fail(Result(status=Status.ERROR, message=message))
            return
        self.rounds.append(turns)
        self.result.notes += {turn.fused.warning for turn in turns if turn.fused.warning} - {
            *self.result.notes
        }
        self.result.seconds.device += max(turn.seconds for turn in turns)
        self.result.timing = timing = self._timing(chip)
        has_time = self._seconds * (1 + FEWEST_PAIRS / self._pairs) < self.budget_seconds
        self.is_over = not (timing.valid and timing.noisy and has_time and self._pairs < MOST_PAIRS)

    def fail(self, failure: Result) -> None:
        """A wrong result stays the finding, and a case that passed its verdict is never skipped."""
        result, self.is_over = self.result, True
        result.timing = None
        result.notes += failure.notes
        if result.status is Status.PASS:
            result.status = Status.ERROR if failure.status is Status.SKIP else failure.status
            result.message, result.ranks = f"while timing: {failure.message}", failure.ranks
        else:
            result.notes.append(f"not timed: {failure.message}")

    @property
    def _pairs(self) -> int:
        return sum(len(turns[0].fused.samples_us) for turns in self.rounds)

    @property
    def _seconds(self) -> float:
        return sum(max(turn.seconds for turn in turns) for turns in self.rounds)

    def _timing(self, chip: str | None) -> Timing:
        fused, cascade = self._measurement(_fused), self._measurement(_cascade)
        computing = self._profiled(_cascade, lambda call: call.compute_us)
        calls = self._profiled(_cascade, lambda call: call.total_us)
        # As a share, because on the CPU the profiled calls are not the timed ones.
        compute_share = float(np.median(computing.max(axis=1) / calls.max(axis=1)))
        slow_rank, slow_in = self._slow_rank()
        assert self.case.operator is not None
        kernels = self._kernel_times()
        return Timing(
            fused=fused,
            cascade=cascade,
            communication_us=(1 - compute_share) * cascade.median_us,
            compute_us=compute_share * cascade.median_us,
            kernels_us={name: _median_of_slowest(times) for name, times in kernels.items()},
            kernels_together_us=_median_of_slowest(np.sum([*kernels.values()], 0)) if kernels else None,
            valid=self.result.status is Status.PASS,
            noisy=not (is_settled(fused) and is_settled(cascade)),
            slow_rank=slow_rank,
            slow_in=slow_in,
            input_cells=_input_cells(self.case),
            chip=chip,
            csv_layout=extras_of(self.case.operator).performance_layout,
        )

    def _measurement(self, side: Side) -> Measurement:
        first = self.rounds[0]
        work = Work(
            flops=sum(turn.work.flops for turn in first) / len(first),
            bus_bytes=sum(turn.work.bus_bytes for turn in first) / len(first),
        )
        memory_mb = max(side(turn).memory_mb for turn in first)
        measured = measurement(self._table(lambda turn: side(turn).samples_us), memory_mb, work)
        measured.rank_own_us = np.median(self._profiled(side, lambda call: call.own_us), axis=0).tolist()
        return measured

    def _slow_rank(self) -> tuple[int | None, SideName | None]:
        """A rank may also stay longer inside a fused kernel than the others, whose kernels have ended."""
        signs: list[tuple[SideName, Side, Callable[[CallTime], float]]] = [
            ("fused", _fused, lambda call: call.own_us),
            ("cascade", _cascade, lambda call: call.own_us),
            ("fused", _fused, lambda call: call.own_us + call.fused_kernels_us),
        ]
        for name, side, time in signs:
            calls = self._profiled(side, lambda call: call.elapsed_us)
            if (rank := steadily_slow_rank(self._profiled(side, time), calls)) is not None:
                return rank, name
        return None, None

    def _kernel_times(self) -> dict[str, Times]:
        """Empty unless the fused call has several kernels."""

        def table(name: str) -> Times:
            return self._table(lambda turn: [sample.get(name, 0) for sample in turn.fused.kernels_us])

        names = self.rounds[0][0].fused.kernels_us[0]
        return {name: table(name) for name in names} if len(names) > 1 else {}

    def _profiled(self, side: Side, time: Callable[[CallTime], float]) -> Times:
        return self._table(lambda turn: [time(call) for call in side(turn).profiled])

    def _table(self, times: Callable[[Turn], list[float]]) -> Times:
        return np.concatenate([np.array([times(turn) for turn in turns]).T for turns in self.rounds])


def _median_of_slowest(times: Times) -> float:
    return float(np.median(times.max(axis=1)))


def _input_cells(case: Planned) -> list[str]:
    if case.operator is None or INPUT_COLUMNS[0] not in type(case.operator).model_fields:
        return []
    cells = [case.given.text(column) or "" for column in INPUT_COLUMNS]
    for index, text in enumerate(cells):
        with suppress(CellError):
            cells[index] = str(parse_cell(text) or "")
    return cells
