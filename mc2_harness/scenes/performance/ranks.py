"""What a worker does in a performance sweep: a verdict, a case's turn in a round, or the end of a round."""

from pydantic import TypeAdapter

from mc2_harness.cases.names import folder_name
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.workers import Worker
from mc2_harness.launch.channel import Json
from mc2_harness.scenes.performance.timer import Timer
from mc2_harness.scenes.performance.turns import Turn, take_turn, timer_for
from mc2_harness.scenes.precision.ranks import PrecisionRunner
from mc2_harness.verdict.rank_case import RankCase

END_ROUND = {"end_round": True}
# What a rank answers to END_ROUND: its turns, by the number that their tasks gave.
TURNS = TypeAdapter(dict[int, Turn])


class PerformanceRunner(PrecisionRunner):
    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self._timer: Timer | None = None
        self._turns: dict[int, Turn] = {}

    def __call__(self, worker: Worker, task: Json) -> Json:
        if "turn" in task:
            return self._take_turn(worker, task)
        return self._end_round(worker) if task == END_ROUND else super().__call__(worker, task)

    def _take_turn(self, worker: Worker, task: Json) -> None:
        out, name = self.config.out, folder_name(task["name"])
        case = RankCase(worker.operator_of(task), worker.rank)
        case.load_entry()
        self._timer = self._timer or timer_for(case.device, out)
        traces = out / f"Profiling_Result_mc2_{name}", out / f"Profiling_Result_hccl_mm_{name}"
        self._turns[task["turn"]] = take_turn(case, self._timer, traces, **task["sampling"])

    def _end_round(self, worker: Worker) -> Json:
        turns, self._turns = self._turns, {}
        worker.rank.phase("reading the profile")
        if self._timer:
            self._timer.end_round()
        return TURNS.dump_python(turns, mode="json")
