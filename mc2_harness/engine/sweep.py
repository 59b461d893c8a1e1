"""The leader's part of a scene: runs planned cases on the ranks, and records each as it ends."""

import pkgutil
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from pathlib import Path

from mc2_harness.cases.names import folder_name
from mc2_harness.devices.choice import CHIPS
from mc2_harness.engine.build import Watcher
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.known_failures import report_known_failures
from mc2_harness.engine.listener import Listener
from mc2_harness.engine.outcomes import keep_reports, result_of
from mc2_harness.engine.plan_record import stored_form
from mc2_harness.engine.planned import Planned, parse, place
from mc2_harness.engine.planning import Plan, by_layout
from mc2_harness.engine.production import against_production
from mc2_harness.engine.unused_kernels import refuse_unused_kernels, unused_kernels
from mc2_harness.engine.workers import task_of
from mc2_harness.errors import InputError
from mc2_harness.launch.channel import Json
from mc2_harness.launch.cluster import Cluster
from mc2_harness.launch.outcome import Outcome
from mc2_harness.op_interface.extras import extras_of
from mc2_harness.op_interface.layout import Layout
from mc2_harness.op_interface.limits import Target
from mc2_harness.op_interface.objections import objections, why_not_to_try
from mc2_harness.op_interface.operator import Operator
from mc2_harness.results.exit_status import NOTHING_RAN, exit_status, is_red
from mc2_harness.results.record import CaseRecord, Result, RowKey, Seconds, Status, row_key
from mc2_harness.results.run_writer import RunWriter, storable
from mc2_harness.results.store import RUNS, StoredCases


def sweep_for(config: RunConfig) -> type["Sweep"]:
    sweep_class: type[Sweep] = pkgutil.resolve_name(config.scene.sweep)
    return sweep_class


@dataclass
class Sweep:
    """A scene's subclass overrides `results`, `annotate`, `objections` or `conclude`."""

    cluster: Cluster
    run: RunWriter
    config: RunConfig
    plan: Plan
    listener: Listener
    watcher: Watcher
    target: Target = field(default=Target(), init=False)
    """Known once the workers are up."""

    def run_all(self) -> int:
        """Returns the exit status."""
        pending = self._pending()
        self.listener.sweep_started(self.run, len(pending), len(self.plan.cases))
        early = True
        try:
            left = len(pending)
            for case, result in self._all_results(pending):
                record, left = self._record(case, result), left - 1
                if left and self._stops_at(record):
                    self.run.update(error=f"-x stopped the run at {record.case_name}")
                    self.listener.say(f"{self.run.info.error}, so {left} case(s) did not run")
                    break
            for case, result in self._retries(pending):
                self._record(case, result)
            early = bool(left)
        finally:
            self.listener.sweep_ended(self.run, early)
        return self.conclude()

    def results(self, layout: Layout, cases: Sequence[Planned]) -> Iterator[tuple[Planned, Result]]:
        """Of cases that share a layout. The workers are up."""
        tasks = map(self.task, cases)
        for case, (task, upcoming) in zip(cases, pairwise(chain(tasks, [None])), strict=True):
            yield case, self.result_from(case, *self.run_task(layout, task, upcoming))

    def conclude(self) -> int:
        """The exit status, once every case has its result."""
        cases = StoredCases(self.run.folder)
        status_of_waivers = report_known_failures(cases, self.listener)
        # Another shard may hold the operators that the file is for.
        has_every_operator = {case.given.op for case in self.plan.cases} == {
            case.op for case in self.plan.all_shards
        }
        if has_every_operator and (complaint := unused_kernels(self.config, cases)):
            self.run.update(error=complaint)
            self.listener.error(complaint)
            return NOTHING_RAN
        return exit_status(cases, self.config.fail_on_skip) or status_of_waivers

    def objections(self, case: Planned) -> list[str]:
        """Why the kernel may refuse this case."""
        assert case.operator is not None
        return objections(case.operator, self.target)

    def skip_reasons(self, case: Planned) -> list[str]:
        return self.objections(case) if self.target.family in CHIPS else []

    def annotate(self, operator: Operator, result: Result) -> None:
        chip = self.run.info.chip or self.config.soc
        result.symbol = result.symbol or extras_of(operator).symbol(chip) or operator.name

    def task(self, case: Planned) -> Json:
        assert case.operator is not None
        return task_of(case.operator, case.given) | {"folder": str(self.case_folder(case))}

    def run_task(self, layout: Layout, task: Json, upcoming: Json = None) -> tuple[Outcome, Path]:
        """Workers are only told of the upcoming task, so that they can prepare it."""
        outcome = next(self.cluster.run(layout.size, layout, [task, upcoming], self.config.timeout))
        return outcome, Path(task["folder"])

    def result_from(self, case: Planned, outcome: Outcome, folder: Path) -> Result:
        return self.with_reports(result_of(outcome, self.skip_reasons(case)), outcome, folder)

    def with_reports(self, result: Result, outcome: Outcome, folder: Path) -> Result:
        keep_reports(outcome, self.config.out / folder)
        if outcome.kind != "done" and result.status not in (Status.PASS, Status.SKIP):
            result.notes.append(f"each rank's phase, stack and output are in {self.config.out / folder}")
        return result

    def case_folder(self, case: Planned) -> Path:
        """Relative to the output folder, which each server has for itself."""
        name = f"{case.given.origin.number}-{folder_name(case.given.name)[:60]}-{secrets.token_hex(2)}"
        return Path(RUNS, self.run.info.id, "cases", name)

    def record_of(self, case: Planned, result: Result) -> CaseRecord:
        config = self.config
        if config.repeat and "seed" in case.given.overrides and result.status is not Status.PASS:
            config = replace(config, seed=int(str(case.given.overrides["seed"])), repeat=None)
        return CaseRecord(**dict(result), **dict(stored_form(case, self.plan, config)))

    def _record(self, case: Planned, result: Result) -> CaseRecord:
        self.watcher.check()
        record = self.record_of(case, result)
        self.run.append(record)
        self.listener.case_ended(record)
        return record

    def _stops_at(self, record: CaseRecord) -> bool:
        is_red_skip = self.config.fail_on_skip and record.status is Status.SKIP
        return self.config.stop_on_failure and (is_red(record) or is_red_skip)

    def _pending(self) -> list[Planned]:
        failed_too = self.config.resume == "failed"
        return [
            case
            for case in self.plan.cases
            if self.run.is_pending(*_key(case), case.given.fingerprint, case.world_size, failed_too)
        ]

    def _all_results(self, cases: Sequence[Planned]) -> Iterator[tuple[Planned, Result]]:
        """Those that cannot run come first, before any rank starts."""
        yield from ((case, case.early_result) for case in cases if case.early_result)
        assert self.config.source is not None
        for layout, group in by_layout(cases, self.config.mix or self.config.source.is_mixed).items():
            self._start_workers(layout)
            tried = []
            for case in group:
                if reason := case.operator and why_not_to_try(case.operator, self.target):
                    yield case, Result(status=Status.SKIP, message=reason)
                else:
                    tried.append(case)
            repeated = (self._repeated(layout, case) for case in tried)
            for case, result in repeated if self.config.repeat else self.results(layout, tried):
                assert case.operator is not None
                if result.status is not Status.SKIP and not case.early_result:
                    self.annotate(case.operator, result)
                    result.notes += [*self.objections(case), *against_production(case.given, result)]
                result.notes += case.given.notes
                yield case, result

    def _repeated(self, layout: Layout, case: Planned) -> tuple[Planned, Result]:
        """The case under its first seed that does not pass, or else under its last."""
        assert case.operator is not None and self.config.repeat
        first, seconds = case.operator.seed or 0, Seconds()
        for seed in range(first, first + self.config.repeat):
            given = case.given.model_copy(update={"overrides": case.given.overrides | {"seed": seed}})
            seeded = parse(type(case.operator), given)
            place(seeded, self.plan.world_size, self.config.ep, self.config.tp)
            result = seeded.early_result or next(self.results(layout, [seeded]))[1]
            seconds.total += result.seconds.total
            seconds.device += result.seconds.device
            if result.status is not Status.PASS:
                result.notes.append(f"this is with seed {seed}, after {seed - first} seed(s) that passed")
                break
        else:
            result.notes.append(f"it passed with each of the seeds {first} to {seed}")
        result.seconds = seconds
        return seeded, result

    def _retries(self, pending: Sequence[Planned]) -> Iterator[tuple[Planned, Result]]:
        """Each round starts new workers. A resumed run also makes up the retries that it had not reached."""
        retries, ran_now = self.config.retries, set(map(_key, pending))
        for number in range(1, retries + 1):
            failed = {
                row_key(record)
                for record in StoredCases(self.run.folder)
                if record.failed
                and not record.was_rejected
                and (row_key(record) in ran_now or len(record.failures) <= retries)
            }
            cases = [case for case in self.plan.cases if _key(case) in failed]
            if not cases:
                return
            self.listener.say(f"retry {number} of {retries}: {len(cases)} case(s), on new workers")
            self.cluster.stop_workers()
            yield from self._all_results(cases)

    def _start_workers(self, layout: Layout) -> None:
        self.cluster.start_workers(layout.size, layout)
        worker_info = self.cluster.worker_infos[0]
        refuse_unused_kernels(
            self.config, {case.op for case in self.plan.all_shards}, worker_info["replaced"]
        )
        if self.run.info.chip not in (None, worker_info["chip"]):
            raise InputError(
                f"this run began on {self.run.info.chip}, and cannot continue on {worker_info['chip']}"
            )
        self.target = Target.of(worker_info)
        self.run.update(chip=worker_info["chip"])
        self.run.note_versions(worker_info["versions"])


def _key(case: Planned) -> RowKey:
    origin = case.given.origin
    return storable(origin.workbook), origin.sheet, origin.number
