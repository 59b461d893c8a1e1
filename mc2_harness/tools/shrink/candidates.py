"""Runs candidates on the ranks, within a time budget, and tells whether each fails as the original did."""

import re
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from mc2_harness.cases.case import Case
from mc2_harness.engine.outcomes import result_of
from mc2_harness.engine.workers import Worker, task_of
from mc2_harness.launch.channel import Json
from mc2_harness.launch.cluster import Cluster
from mc2_harness.launch.outcome import Outcome
from mc2_harness.op_interface.limits import Target
from mc2_harness.op_interface.mistakes import OperatorError
from mc2_harness.op_interface.objections import skip_reasons
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import layout_of
from mc2_harness.results.record import Result, Status
from mc2_harness.scenes.precision.ranks import PrecisionRunner
from mc2_harness.tools.shrink.recording import record_calls


class OutOfTime(Exception):
    pass


class Verdict(NamedTuple):
    result: Result
    way: object
    """Equal for the same fault, or for the same exception or signal but for its numbers."""
    is_about_the_kernel: bool
    """False if the case was skipped or could not be judged, or if the operator itself has a mistake."""


class ShrinkRunner(PrecisionRunner):
    def __call__(self, worker: Worker, task: Json) -> Json:
        return record_calls(worker, task) if "recording" in task else super().__call__(worker, task)


@dataclass
class Candidates:
    cluster: Cluster
    timeout: float
    count: int = 0
    failure: Result = field(init=False)
    """Of the last case that failed in the original's way."""
    way: object = None
    _deadline: float = 0

    def run(self, operator: Operator, row: Case, timeout: float, **more: Json) -> Outcome:
        layout = layout_of(operator)
        [outcome] = self.cluster.run(layout.size, layout, [task_of(operator, row) | more], timeout)
        return outcome

    def start(self, operator: Operator, row: Case, budget_seconds: float) -> Result:
        """Runs the original, and then starts the clock."""
        self.failure, self.way, _ = self.judge(operator, row, self.timeout)
        self._deadline = time.monotonic() + budget_seconds
        return self.failure

    def fails_alike(self, operator: Operator, row: Case) -> bool:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise OutOfTime
        self.count += 1
        result, way, _ = self.judge(operator, row, min(self.timeout, left))
        if result.status is Status.TIMEOUT and left < self.timeout:
            raise OutOfTime
        if way == self.way:
            self.failure = result
        return way == self.way

    def judge(self, operator: Operator, row: Case, timeout: float) -> Verdict:
        outcome = self.run(operator, row, timeout)
        result = result_of(outcome, skip_reasons(operator, Target.of(self.cluster.worker_infos[0])))
        causes = {
            (report.exception_type, re.sub(r"\d+", "", report.exception_text.partition("\n")[0]))
            if outcome.kind == "error"
            else report.exit_code
            for report in outcome.reports
            if report.rank in outcome.culprits[:1] and outcome.kind != "timeout"
        }
        has_mistake = any(report.exception_type == OperatorError.__name__ for report in outcome.reports)
        cannot_be_judged = result.status is Status.ERROR and (outcome.kind == "done" or has_mistake)
        way = result.status, result.fault, causes
        return Verdict(result, way, result.status is not Status.SKIP and not cannot_be_judged)
