"""Draws the next case's inputs on a spare core while the present case has the device."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from mc2_harness.captures.kept import Kept, kept_file, write_kept
from mc2_harness.captures.replayed import rerouted, use_saved_inputs
from mc2_harness.cases.case import Case
from mc2_harness.cases.cells import raw_cell
from mc2_harness.engine.workers import Worker, flags_to_keep
from mc2_harness.launch.channel import Json
from mc2_harness.op_interface.tracing import traits_of
from mc2_harness.tensors.specs import HostInputs
from mc2_harness.verdict.rank_case import RankCase

_MOST_INPUT_BYTES = 512 << 20
_PLACING = ("world_size", "subgroups", "ep_size", "tp_size", "ep_ranks_list", "tp_ranks_list")


class Lookahead:
    def __init__(self) -> None:
        self._drawer = ThreadPoolExecutor(1)  # starts its thread on first use, so after the fork
        self._next: tuple[Json, RankCase] | None = None

    def case_of(self, worker: Worker, task: Json, draws_ahead: bool) -> RankCase:
        expected, self._next = self._next, None
        case = expected[1] if expected and expected[0] == task else _new_case(worker, task)
        upcoming = worker.context.upcoming
        if upcoming and draws_ahead and not upcoming["case"]["saved"] and torch.get_num_threads() > 1:
            ahead = _new_case(worker, upcoming)
            if traits_of(ahead.operator).workload.input_bytes <= _MOST_INPUT_BYTES:
                ahead.draw_ahead(self._drawer)
                self._next = upcoming, ahead
        return case


def _new_case(worker: Worker, task: Json) -> RankCase:
    operator, given = worker.operator_of(task), Case.model_validate(task["case"])
    case = RankCase(rerouted(operator, given.saved) if given.saved else operator, worker.rank)
    if given.saved:
        use_saved_inputs(case, given.saved)

    def keep_inputs(folder: Path, inputs: HostInputs) -> None:
        placing = {column: raw_cell(getattr(operator, column)) for column in _PLACING}
        cells = given.cells | given.overrides | placing
        whole = Case(op=given.op, name=given.name, cells=cells, saved=given.saved)
        write_kept(kept_file(folder, worker.context.rank), Kept(whole, flags_to_keep(worker.config)), inputs)

    case.keep_inputs = keep_inputs
    return case
