"""Runs planned cases on the ranks, and records each as it ends."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

from mc2_harness.cases.names import folder_name
from mc2_harness.engine.plan import Planned, by_layout
from mc2_harness.engine.run_case import as_written, keep_reports, result_of, undocumented
from mc2_harness.engine.workers import task_of
from mc2_harness.launch.channel import Json
from mc2_harness.launch.cluster import Cluster
from mc2_harness.launch.outcome import Outcome
from mc2_harness.op_interface.extras import extras_of
from mc2_harness.op_interface.layout import Layout
from mc2_harness.results.record import CaseRecord, Result, Status
from mc2_harness.results.store import RUNS, RunWriter
from mc2_harness.scenes.settings import Settings


@dataclass
class Sweep:
    cluster: Cluster
    run: RunWriter
    settings: Settings
    repro: Callable[[Planned], str]

    def records(self, cases: Sequence[Planned], mix: bool) -> Iterator[CaseRecord]:
        """Those that cannot run come first, before any rank starts."""
        for case in cases:
            if case.early_result:
                yield self._record(case, case.early_result)
        for layout, group in by_layout(cases, mix).items():
            self._start(layout)
            for case, result in self.results(layout, group):
                self._annotate(case, result)
                yield self._record(case, result)

    def results(self, layout: Layout, cases: Sequence[Planned]) -> Iterator[tuple[Planned, Result]]:
        tasks = map(self._task, cases)
        for case, (task, upcoming) in zip(cases, pairwise(chain(tasks, [None])), strict=True):
            yield case, self._conclude(case, *self._run(layout, task, upcoming))

    def _task(self, case: Planned) -> Json:
        assert case.operator is not None
        return task_of(case.operator, case.row) | {"folder": str(self._case_folder(case))}

    def _run(self, layout: Layout, task: Json, upcoming: Json = None) -> tuple[Outcome, Path]:
        """Workers only hear of the upcoming task, so that they can prepare it."""
        outcome = next(self.cluster.run(layout.size, layout, [task, upcoming], self.settings.timeout))
        return outcome, Path(task["folder"])

    def _conclude(self, case: Planned, outcome: Outcome, folder: Path) -> Result:
        return self._with_reports(result_of(outcome, self._undocumented(case)), outcome, folder)

    def _undocumented(self, case: Planned) -> str | None:
        assert case.operator is not None
        return undocumented(case.operator, self.run.info.chip, self._is_dfx and case.is_illegal)

    @property
    def _is_dfx(self) -> bool:
        return self.settings.scene.purpose == "dfx"

    def _with_reports(self, result: Result, outcome: Outcome, folder: Path) -> Result:
        keep_reports(outcome, self.settings.out / folder)
        if outcome.kind != "done" and result.status not in (Status.PASS, Status.SKIP):
            result.notes.append(f"each rank's phase, stack and output are in {self.settings.out / folder}")
        return result

    def _start(self, layout: Layout) -> None:
        self.cluster.start_workers(layout.size, layout)
        worker_info = self.cluster.worker_infos[0]
        self.run.update(chip=worker_info["chip"])
        self.run.note_versions(worker_info["versions"])

    def _case_folder(self, case: Planned) -> Path:
        """Relative to the output folder, which each server has for itself."""
        name = f"{case.row.origin.number}-{folder_name(case.row.name)[:60]}-{secrets.token_hex(2)}"
        return Path(RUNS, self.run.info.id, "cases", name)

    def _annotate(self, case: Planned, result: Result) -> None:
        operator, chip = case.operator, self.run.info.chip
        assert operator is not None
        if result.status is Status.SKIP:
            return
        with as_written():
            result.symbol = (
                result.symbol or extras_of(operator).symbol(chip or self.settings.soc) or operator.name
            )
        if self.settings.kernels and not self.settings.scene.calls_kernel:
            result.notes.append(
                f"this scene calls no Python kernel, so {self.settings.kernels} was not tested"
            )
        if not self._is_dfx:
            result.notes += [
                f"outside CANN's documented limits: {warning}" for warning in operator.warnings()
            ]
        if reason := self._undocumented(case):
            result.notes.append(reason)

    def _record(self, case: Planned, result: Result) -> CaseRecord:
        record = self._record_of(case, result)
        self.run.append(record)
        return record

    def _record_of(self, case: Planned, result: Result) -> CaseRecord:
        return CaseRecord(
            **dict(result),
            op=case.op.name,
            workbook=case.row.origin.workbook,
            sheet=case.row.origin.sheet,
            case_name=case.row.name,
            case_number=case.row.origin.number,
            fingerprint=case.row.fingerprint,
            scene=self.settings.scene.name,
            purpose=self.settings.scene.purpose,
            device=self.settings.device,
            world_size=case.world_size,
            repro=self.repro(case),
        )
