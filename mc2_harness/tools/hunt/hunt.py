"""Runs drawn cases on the ranks, and leaves a workbook for each distinct failure."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from mc2_harness.cases.case import Case, Origin
from mc2_harness.cases.writer import write_workbook
from mc2_harness.engine.config import DEFAULT_TIMEOUT, RunConfig
from mc2_harness.engine.planned import Planned
from mc2_harness.errors import InputError
from mc2_harness.launch.cluster import Cluster
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import layout_of
from mc2_harness.op_interface.points import case_name, label_of
from mc2_harness.results.record import Status
from mc2_harness.tools.hunt.coverage import Coverage
from mc2_harness.tools.shrink import bug_report
from mc2_harness.tools.shrink.candidates import Candidates, OutOfTime, Verdict
from mc2_harness.tools.shrink.search import Search

# After its first find, a hunt looks this much further for failures of other kinds.
_CASES_AFTER_A_FIND = 40
_MOST_FINDS = 5
_SECONDS_BETWEEN_REPORTS = 5
_CALLS_TO_REPEAT_A_RACE = 50
_EARLIER_CASES = 24
# So many cases without a verdict, and none with one, show that the kernel cannot be tested here.
_MOST_WITHOUT_A_VERDICT = 20


class Hunt:
    def __init__(
        self,
        op: type[Operator],
        cluster: Cluster,
        config: RunConfig,
        seconds: float,
        say: Callable[[str], None],
    ) -> None:
        self.coverage = Coverage(op)
        self.workbooks: list[Path] = []
        self._cluster, self._config, self._say = cluster, config, say
        self._candidates = Candidates(cluster, config.timeout)
        self._start = self._last_report = time.monotonic()
        self._seconds = seconds
        self._ways: list[object] = []
        self._earlier: deque[Case] = deque(maxlen=_EARLIER_CASES)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def run(self, cases: Iterable[Planned]) -> None:
        """A case that has started gets its whole timeout, so that a hang is found and not cut short."""
        after_a_find = 0
        for case in cases:
            self._try(case)
            coverage = self.coverage
            after_a_find += bool(self.workbooks)
            is_hopeless = len(coverage.not_judged) == coverage.cases >= _MOST_WITHOUT_A_VERDICT
            has_enough = after_a_find > _CASES_AFTER_A_FIND or len(self.workbooks) >= _MOST_FINDS
            if is_hopeless or has_enough or self.elapsed >= self._seconds:
                break
            if time.monotonic() - self._last_report >= _SECONDS_BETWEEN_REPORTS:
                self._report(f"{coverage.cases} cases, {coverage.failed} failed")
        if len(self.coverage.not_judged) == self.coverage.cases:
            raise InputError(f"no case reached a verdict. The first: {self.coverage.not_judged[0].message}")

    def _try(self, case: Planned) -> None:
        if case.early_result:
            return self.coverage.not_judged.append(case.early_result)
        assert case.operator is not None
        verdict = self._candidates.judge(case.operator, case.given, self._config.timeout)
        if verdict.result.used_kernels_file is False and not self.coverage.cases:
            raise InputError(f"--kernels {self._config.kernels} replaces no kernel that this hunt calls")
        if not verdict.is_about_the_kernel:
            return self.coverage.not_judged.append(verdict.result)
        self.coverage.add(case.operator, verdict.result)
        if verdict.result.status is not Status.PASS and verdict.way not in self._ways:
            self._ways.append(verdict.way)
            self._report(
                f"case {self.coverage.cases} fails: {bug_report.describe(case.operator, verdict.result)}"
            )
            self._keep(case.operator, case.given, verdict)
        return self._earlier.append(case.given)

    def _keep(self, operator: Operator, row: Case, found: Verdict) -> None:
        """The workbook is written at once, and again whenever a better one is known."""
        folder = bug_report.new_folder(self._config.out, row.name)
        path = bug_report.write_row(folder, operator, row)
        self.workbooks.append(path)
        stressed = row.model_copy(update={"cells": row.cells | {"stress": _CALLS_TO_REPEAT_A_RACE}})
        # Waiting for a hang once more could take longer than the whole hunt.
        if found.result.status is Status.TIMEOUT and self._seconds - self.elapsed < self._config.timeout:
            self._say("  the time budget leaves no time to repeat or shrink a hang")
        elif alone := next((each for each in (row, stressed) if self._fails_alone(operator, each)), None):
            bug_report.write_row(folder, operator, alone)
            operator = self._shrink(type(operator).from_row(alone), alone, folder)
        else:
            rows = [each.cells for each in (*self._earlier, row) if _same_groups(each, row)]
            write_workbook(path, {"Sheet1": rows}, type(operator))
            self._say(
                f"  it does not fail alone, so the workbook also holds the {len(rows) - 1} case(s) before it"
            )
        chosen = row.model_copy(update={"origin": Origin(flags=("--xlsx", str(path)))})
        ranks = layout_of(operator).size
        config = replace(
            self._config, stress=0, weight_same=False, data=None, subgroups=None, arithmetic=None
        )
        if found.result.status is not Status.TIMEOUT:
            config = replace(config, timeout=max(config.timeout, DEFAULT_TIMEOUT))
        self._say(f"  rerun: {config.rerun_line(chosen, ranks, ranks)}")
        self._earlier.clear()

    def _fails_alone(self, operator: Operator, row: Case) -> bool:
        """In fresh workers, which no earlier case has left anything in. Later candidates must fail alike."""
        self._cluster.stop_workers()
        result = self._candidates.start(operator, row, self._seconds - self.elapsed)
        return result.status not in (Status.PASS, Status.SKIP)

    def _shrink(self, operator: Operator, row: Case, folder: Path) -> Operator:
        self._ways.append(self._candidates.way)
        search = Search(row, operator, self._candidates.fails_alike)
        try:
            search.run()
        except OutOfTime:
            self._say("  the time budget ran out; give the workbook to shrink to go on")
        smallest, failure = search.operator, self._candidates.failure
        if search.row is row or (
            failure.status is not Status.TIMEOUT and not self._fails_alone(smallest, search.row)
        ):
            self._say("  no smaller case was found that fails alone")
            return operator
        name = case_name(type(smallest), f"{smallest.data}_{label_of(type(smallest), smallest.point())}")
        bug_report.write_row(folder, smallest, search.row.model_copy(update={"name": name}))
        self._report(f"smallest, with {smallest.data} data: {bug_report.describe(smallest, failure)}")
        return smallest

    def _report(self, text: str) -> None:
        self._last_report = time.monotonic()
        self._say(f"[{self.elapsed:4.0f} s] {text}")


def _same_groups(first: Case, second: Case) -> bool:
    return all(
        first.cells.get(name) == second.cells.get(name) for name in ("world_size", "subgroups", "tp_size")
    )
