"""The workers' part of a scene: what each rank does with a case."""

import pkgutil
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from mc2_harness.devices.device import MissingEntry
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.lookahead import Lookahead
from mc2_harness.engine.subgroups import answer_of_subgroup
from mc2_harness.engine.workers import Worker
from mc2_harness.launch.channel import Json
from mc2_harness.results.record import Result, Status
from mc2_harness.verdict.rank_case import RankCase


def runner_for(config: RunConfig) -> "CaseRunner":
    runner: CaseRunner = pkgutil.resolve_name(config.scene.runner)(config)
    return runner


class CaseRunner(ABC):
    """It is made before the fork, so each worker gets an unused copy."""

    draws_ahead: ClassVar[bool] = False
    """Whether the next case's inputs may be drawn while this one runs."""

    def __init__(self, config: RunConfig) -> None:
        # A kernel may change the working folder.
        self.config = replace(config, out=config.out.absolute())
        self._lookahead = Lookahead()

    @abstractmethod
    def run(self, case: RankCase, evidence: Path | None) -> Result:
        """`evidence` is the folder where the case may keep files. It does not exist yet."""

    def __call__(self, worker: Worker, task: Json) -> Json:
        config = self.config
        case = self._lookahead.case_of(worker, task, self.draws_ahead)
        try:
            if config.scene.calls_kernel:
                case.load_entry()
            result = self.run(case, config.out / task["folder"] if "folder" in task else None)
        except MissingEntry as missing:
            result = Result(status=Status.SKIP, message=str(missing))
        if config.kernels and (called := case.kernels_called):
            own = called - worker.rank.kernels.replaced
            result.used_kernels_file = own != called
            # Kernels that are called together may have to come from one author.
            if own == called or (own and result.status is Status.FAIL):
                result.notes.append(
                    f"{config.kernels} has no {' or '.join(sorted(own))}, so the device's own kernel ran"
                )
        result.notes += case.notes
        result.seconds.device = case.device_seconds
        if case.operator.subgroups > 1:
            return answer_of_subgroup(result, case.group)
        return result.model_dump(exclude_defaults=True)
