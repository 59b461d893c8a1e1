"""A sweep of DFX cases. Device logs arrive late, so a batch is recorded once its workers have exited."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from mc2_harness.engine.plan import Planned
from mc2_harness.engine.run_case import result_of, run_case
from mc2_harness.engine.sweep import Sweep
from mc2_harness.engine.workers import Worker
from mc2_harness.errors import InputError
from mc2_harness.launch.channel import Json
from mc2_harness.launch.outcome import Outcome
from mc2_harness.op_interface.layout import Layout
from mc2_harness.results.ascend_logs.lines import CaseErrors, attach, error_lines, log_root
from mc2_harness.results.files import writing
from mc2_harness.results.record import Result
from mc2_harness.scenes.dfx.refusals import MOST_LOG_LINES, judge_dfx

# A batch costs one start-up, and it is the most that SIGKILL can lose.
BATCH_SECONDS = {"npu": 60, "cpu": 0}
# In the run's folder on each server, so by that server's clock: lines of "time pid case-folder".
STARTS = "starts.txt"


class _Ran(NamedTuple):
    case: Planned
    outcome: Outcome
    folder: Path


@dataclass
class DfxSweep(Sweep):
    several_servers: bool = False

    def results(self, layout: Layout, cases: Sequence[Planned]) -> Iterator[tuple[Planned, Result]]:
        batch: list[_Ran] = []
        try:
            for case in cases:
                batch.append(_Ran(case, *self._run(layout, self._task(case))))
                seconds = sum(ran.outcome.seconds for ran in batch)
                if seconds >= BATCH_SECONDS[self.settings.device] or case is cases[-1]:
                    remote = self._flush_logs(layout, batch)
                    whole, batch = batch, []
                    yield from self._judged(whole, remote)
        except (KeyboardInterrupt, InputError):
            # Finished cases are kept, with the lines that have arrived.
            yield from self._judged(batch, [])
            raise

    def _flush_logs(self, layout: Layout, batch: Sequence[_Ran]) -> list[Json]:
        """Ends the workers. Returns what other servers then find in their logs."""
        if self.settings.device == "cpu":
            return []
        self.cluster.stop_workers()
        if not self.several_servers:
            return []
        task = {"logs_of": [str(ran.folder) for ran in batch]}
        [outcome] = self.cluster.run(layout.size, layout, [task], self.settings.timeout)
        return list(filter(None, outcome.results))

    def _judged(self, batch: Sequence[_Ran], remote: Sequence[Json]) -> Iterator[tuple[Planned, Result]]:
        by_server = [_logs_of([str(ran.folder) for ran in batch], self.settings.out), *remote]
        for case, outcome, folder in batch:
            found = [server[str(folder)] for server in by_server if str(folder) in server]
            # Servers that share a file system find the same lines.
            plog, device = (
                list(dict.fromkeys(line for errors in found for line in errors[log]))
                for log in ("plog", "device")
            )
            plain = result_of(outcome, self._undocumented(case))
            result = judge_dfx(case, outcome, plain, CaseErrors(plog, device), self.settings.device)
            yield case, self._with_reports(result, outcome, folder)


def handle_dfx_task(worker: Worker, task: Json) -> Json:
    out, context = worker.settings.out, worker.context
    if "logs_of" in task:
        return _logs_of(task["logs_of"], out) if context.rank and not context.local_rank else None
    if worker.settings.device == "npu":
        starts = _starts_file(task["folder"], out)
        with writing(starts):
            starts.parent.mkdir(parents=True, exist_ok=True)
            with starts.open("a", encoding="utf-8") as file:
                file.write(f"{time.time():.6f} {os.getpid()} {task['folder']}\n")
    return run_case(worker, task)


def _starts_file(case_folder: str, out: Path) -> Path:
    return out / Path(case_folder).parents[1] / STARTS


def _logs_of(folders: Sequence[str], out: Path) -> dict[str, dict[str, list[str]]]:
    """This server's ERROR lines, by the folder of the case that had started last."""
    if not folders or not (path := _starts_file(folders[0], out)).exists():
        return {}
    starts: dict[str, datetime] = {}
    pids = set()
    for line in path.read_bytes().decode(errors="replace").split("\n"):
        match line.split(" ", 2):
            case [seconds, pid, folder] if folder in folders:
                starts.setdefault(folder, datetime.fromtimestamp(float(seconds)))
                pids.add(int(pid))
    if not starts:
        return {}
    times = [*starts.values(), datetime.now()]
    by_case = attach(error_lines(log_root(), times[0], times[-1], pids), list(pairwise(times)))
    return {
        folder: {log: lines[: 10 * MOST_LOG_LINES] for log, lines in asdict(errors).items()}
        for folder, errors in zip(starts, by_case, strict=True)
    }
