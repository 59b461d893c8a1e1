"""A sweep of DFX cases. Device logs arrive late, so a batch is recorded once its workers have exited."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

from mc2_harness.cases.columns import ColumnError
from mc2_harness.engine.outcomes import result_of
from mc2_harness.engine.planned import Planned
from mc2_harness.engine.sweep import Sweep
from mc2_harness.errors import InputError
from mc2_harness.launch.channel import Json
from mc2_harness.launch.outcome import Outcome
from mc2_harness.op_interface.layout import Layout
from mc2_harness.op_interface.objections import chips_that_refuse, why_absent
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import validate
from mc2_harness.results.ascend_logs.lines import CaseErrors
from mc2_harness.results.record import Result, Status
from mc2_harness.scenes.dfx.logs import logs_of
from mc2_harness.scenes.dfx.refusals import judge_dfx

# A batch costs one start-up, and it is the most that SIGKILL can lose.
BATCH_SECONDS = {"npu": 60, "cpu": 0}


class _Ran(NamedTuple):
    case: Planned
    outcome: Outcome
    folder: Path


def _as_written() -> AbstractContextManager[None]:
    """The cells are not checked, so an operator may be unable to answer a question about them."""
    return suppress(ColumnError, LookupError, ValueError, ArithmeticError)


class DfxSweep(Sweep):
    def objections(self, case: Planned) -> list[str]:
        assert case.operator is not None
        if absence := why_absent(type(case.operator), self.target):
            return [absence]
        with _as_written():
            # An illegal case breaks a limit on purpose.
            return [] if case.is_illegal else super().objections(case)
        return []

    def annotate(self, operator: Operator, result: Result) -> None:
        with _as_written():
            super().annotate(operator, result)

    def results(self, layout: Layout, cases: Sequence[Planned]) -> Iterator[tuple[Planned, Result]]:
        batch: list[_Ran] = []
        try:
            for case in cases:
                batch.append(_Ran(case, *self.run_task(layout, self.task(case))))
                seconds = sum(ran.outcome.seconds for ran in batch)
                if seconds >= BATCH_SECONDS[self.config.device] or case is cases[-1]:
                    remote = self._flush_logs(layout, batch)
                    whole, batch = batch, []
                    yield from self._judged(whole, remote)
        except (KeyboardInterrupt, InputError):
            # Finished cases are kept, with the lines that have arrived.
            yield from self._judged(batch, [])
            raise

    def _illegal_only_on(self, case: Planned) -> list[str]:
        """The cpu device's own kernels enforce only the limits that all chips share."""
        assert case.operator is not None
        if case.is_illegal and self.config.device == "cpu":
            with _as_written():
                validate(case.operator)
                return [] if super().objections(case) else chips_that_refuse(case.operator)
        return []

    def _flush_logs(self, layout: Layout, batch: Sequence[_Ran]) -> list[Json]:
        """Ends the workers. Returns what other servers then find in their logs."""
        if self.config.device == "cpu":
            return []
        self.cluster.stop_workers()
        if self.config.topology.server_num == 1:
            return []
        task = {"logs_of": [str(ran.folder) for ran in batch]}
        [outcome] = self.cluster.run(layout.size, layout, [task], self.config.timeout)
        return list(filter(None, outcome.results))

    def _judged(self, batch: Sequence[_Ran], remote: Sequence[Json]) -> Iterator[tuple[Planned, Result]]:
        by_server = [logs_of([str(ran.folder) for ran in batch], self.config.out), *remote]
        for case, outcome, folder in batch:
            found = [server[str(folder)] for server in by_server if str(folder) in server]
            # Servers that share a file system find the same lines.
            plog, device = (
                list(dict.fromkeys(line for errors in found for line in errors[log]))
                for log in ("plog", "device")
            )
            plain = result_of(outcome, self.skip_reasons(case))
            result = judge_dfx(case, outcome, plain, CaseErrors(plog, device), self.config.device)
            if outcome.kind == "done" and (chips := self._illegal_only_on(case)):
                message = f"the row is illegal only on {' and '.join(chips)}, and the cpu device has no chip"
                result = Result(status=Status.SKIP, message=message)
            yield case, self.with_reports(result, outcome, folder)
