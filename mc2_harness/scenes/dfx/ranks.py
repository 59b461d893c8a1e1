"""Gives the kernel a row as it is written, with no golden. The leader judges what the ranks raise."""

from pathlib import Path

from mc2_harness.devices.cpu_kernels.checks import enforce_documented_limits
from mc2_harness.engine.run_case import CaseRunner
from mc2_harness.engine.workers import Worker
from mc2_harness.launch.channel import Json
from mc2_harness.results.record import Result, Status
from mc2_harness.scenes.dfx.logs import logs_of, note_start
from mc2_harness.verdict.rank_case import RankCase

# What a rank raises in any other phase comes from the harness, and is no answer of the kernel's.
KERNEL_PHASES = ("fused", "compiling")


class DfxRunner(CaseRunner):
    def run(self, case: RankCase, evidence: Path | None) -> Result:
        enforce_documented_limits(True)
        upload = case.upload(case.random_inputs(calibrated=False))
        # Ranks that start together refuse together, and their workers can be kept.
        case.group.meet()
        with case.on_device("fused"):
            case.fused(upload)
        return Result(status=Status.PASS)

    def __call__(self, worker: Worker, task: Json) -> Json:
        context = worker.context
        if "logs_of" in task:
            return (
                logs_of(task["logs_of"], self.config.out) if context.rank and not context.local_rank else None
            )
        if self.config.device == "npu":
            note_start(task["folder"], self.config.out)
        return super().__call__(worker, task)
