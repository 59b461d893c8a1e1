"""Draws the next case's inputs on a spare core while the present case has the device."""

from concurrent.futures import ThreadPoolExecutor

import torch

from mc2_harness.engine.workers import Worker
from mc2_harness.launch.channel import Json
from mc2_harness.op_interface.tracing import traits_of
from mc2_harness.verdict.rank_case import RankCase

_MOST_INPUT_BYTES = 512 << 20


class Lookahead:
    def __init__(self) -> None:
        self._drawer = ThreadPoolExecutor(1)  # starts its thread on first use, so after the fork
        self._next: tuple[Json, RankCase] | None = None

    def case_of(self, worker: Worker, task: Json, draws_ahead: bool) -> RankCase:
        expected, self._next = self._next, None
        case = expected[1] if expected and expected[0] == task else _new_case(worker, task)
        upcoming = worker.context.upcoming
        if upcoming and draws_ahead and torch.get_num_threads() > 1:
            ahead = _new_case(worker, upcoming)
            if traits_of(ahead.operator).workload.input_bytes <= _MOST_INPUT_BYTES:
                ahead.draw_ahead(self._drawer)
                self._next = upcoming, ahead
        return case


def _new_case(worker: Worker, task: Json) -> RankCase:
    return RankCase(worker.operator_of(task), worker.rank)
