"""A sweep that gives each case its verdict and then its timing, and judges that against a baseline run.

Every step is a task of its own, so a hang or a crash is blamed on one case. The others lose at most the
round in hand, and take their turns again.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mc2_harness.engine.planned import Planned
from mc2_harness.engine.sweep import Sweep
from mc2_harness.engine.workers import task_of
from mc2_harness.launch.outcome import Outcome
from mc2_harness.op_interface.layout import Layout
from mc2_harness.results.curves import curves_of, describe_curves
from mc2_harness.results.record import Result, Status, row_key
from mc2_harness.results.regression import compare_runs, refuse_unlike
from mc2_harness.results.store import Run, load_run
from mc2_harness.results.timing import SMALLEST_EFFECT, TIME_BUDGET_SECONDS, Change
from mc2_harness.scenes.performance.gate import read_baseline, report_regressions
from mc2_harness.scenes.performance.ranks import END_ROUND, TURNS
from mc2_harness.scenes.performance.samples import CaseSamples
from mc2_harness.scenes.performance.text import describe_slow_ranks

# How many cases share a round. On an NPU a round is one profiler capture.
BATCH_SIZES = {"npu": 32, "cpu": 1}
PROFILE_READING_SECONDS = 900


@dataclass
class PerformanceSweep(Sweep):
    baseline: Run | None = None

    def __post_init__(self) -> None:
        config = self.config
        self.smallest_effect = config.smallest_effect or SMALLEST_EFFECT
        self.budget_seconds = config.time_budget or TIME_BUDGET_SECONDS
        if config.baseline is not None:
            self.baseline = read_baseline(config.baseline, config.out, self.run.info)

    def conclude(self) -> int:
        run = load_run(self.run.folder)
        cases = ((each, each.timing.change if each.timing else None) for each in run.all_cases)
        for line in (*describe_curves(curves_of(cases)), *describe_slow_ranks(run.records)):
            self.listener.say(line)
        gate = report_regressions(run, self.baseline is not None, self.listener)
        return super().conclude() or gate

    def results(self, layout: Layout, cases: Sequence[Planned]) -> Iterator[tuple[Planned, Result]]:
        if self.baseline:
            refuse_unlike(self.baseline.info, self.run.info)
        size = BATCH_SIZES[self.config.device]
        for start in range(0, len(cases), size):
            batch = list(super().results(layout, cases[start : start + size]))
            ran = [(case, result) for case, result in batch if result.status in (Status.PASS, Status.FAIL)]
            self._measure(layout, ran)
            if self.baseline:
                self._gate(layout, ran, self.baseline)
            yield from batch

    def _gate(self, layout: Layout, cases: Sequence[tuple[Planned, Result]], baseline: Run) -> None:
        """A case is slower only if it looks so twice, and the second time alone passes the test."""
        suspects = {
            index: change
            for index, change in self._compare(cases, baseline).items()
            if change.verdict == "slower" or change.ratio > 1 + self.smallest_effect
        }
        if not suspects:
            return
        # New processes, so that no accident of the old ones repeats.
        self.cluster.stop_workers()
        self._measure(layout, [cases[index] for index in suspects])
        for index, change in self._compare(cases, baseline).items():
            if index in suspects:
                again = f"measured again, after {suspects[index].ratio - 1:+.1%} the first time"
                change.note = "; ".join(filter(None, [again, change.note]))

    def _compare(self, cases: Sequence[tuple[Planned, Result]], baseline: Run) -> dict[int, Change]:
        """Gives each timing its change, and returns those by their place in `cases`."""
        records = [self.record_of(case, result) for case, result in cases]
        changes = compare_runs(baseline.records, records, self.smallest_effect, len(self.plan.cases))
        found = {}
        for index, (_, result) in enumerate(cases):
            if result.timing:
                found[index] = result.timing.change = changes[row_key(records[index])]
        return found

    def _measure(self, layout: Layout, cases: Sequence[tuple[Planned, Result]]) -> None:
        trials = [CaseSamples(case, result, self.budget_seconds) for case, result in cases]
        while trials := [trial for trial in trials if not trial.is_over]:
            started = time.monotonic()
            self._round(layout, trials)
            for trial in trials:
                trial.result.seconds.total += (time.monotonic() - started) / len(trials)

    def _round(self, layout: Layout, trials: Sequence[CaseSamples]) -> None:
        in_round = []
        for number, trial in enumerate(trials):
            case = trial.case
            assert case.operator is not None
            turn = {"turn": number, "name": case.given.name, "sampling": trial.next_turn}
            timeout = self.config.timeout + 2 * self.budget_seconds
            [outcome] = self.cluster.run(
                layout.size, layout, [task_of(case.operator, case.given) | turn], timeout
            )
            in_round.append(trial)
            if outcome.kind != "done":
                self._fail([trial], outcome)
                in_round.clear()
        if not in_round:
            return
        [outcome] = self.cluster.run(layout.size, layout, [END_ROUND], PROFILE_READING_SECONDS)
        if outcome.kind != "done":
            self._fail(in_round, outcome)
            return
        by_rank = [TURNS.validate_python(turns) for turns in outcome.results]
        for number in by_rank[0]:
            trials[number].add([turns[number] for turns in by_rank], self.run.info.chip)

    def _fail(self, trials: Sequence[CaseSamples], outcome: Outcome) -> None:
        for trial in trials:
            trial.fail(self.result_from(trial.case, outcome, self.case_folder(trial.case)))
        # Workers that survive would hold half a turn in their open capture.
        self.cluster.stop_workers()
