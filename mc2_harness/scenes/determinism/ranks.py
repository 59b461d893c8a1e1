"""Does the kernel give the same bytes for the same inputs, whichever rank comes late? And are they right?"""

import importlib
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.run_case import CaseRunner
from mc2_harness.results.record import Result, Status
from mc2_harness.results.wording import name_ranks
from mc2_harness.scenes.precision.evidence import keep_evidence
from mc2_harness.scenes.precision.ranks import check_precision, md5_of
from mc2_harness.verdict.calls import Call, call_in_a_row
from mc2_harness.verdict.rank_case import RankCase
from mc2_harness.verdict.uploads import as_bytes, same_bytes

DELAY_SECONDS = 0.05


class DeterminismRunner(CaseRunner):
    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        torch.use_deterministic_algorithms(True)
        # Filling new tensors would hide that a kernel reads memory which it has not written.
        with suppress(ModuleNotFoundError):  # torch 2.1 has no such switch
            switches: Any = importlib.import_module("torch.utils.deterministic")
            switches.fill_uninitialized_memory = False

    def run(self, case: RankCase, evidence: Path | None) -> Result:
        result, first = check_precision(case, self.config, evidence)
        repeats = {late: _repeat(case, first, late) for late in sorted({0, case.group.size - 1})}
        found = [
            f"with rank {late} late, {name} {difference}"
            for late, again in repeats.items()
            for name, output in first.outputs.items()
            if (difference := _difference(output, again.outputs.get(name)))
        ]
        by_rank = case.group.share([found[0] if found else None, md5_of(first.outputs)])
        result.repeatable = [not difference for difference, _ in by_rank]
        result.md5 = [digests for _, digests in by_rank]
        if unsteady := [rank for rank, same in enumerate(result.repeatable) if not same]:
            _fail(result, unsteady, by_rank[unsteady[0]][0])
            if evidence:
                notes = keep_evidence(case, [first, *repeats.values()], evidence)
                result.notes = list(dict.fromkeys(result.notes + notes))
        return result


def _repeat(case: RankCase, first: Call, late: int) -> Call:
    def line_up() -> None:
        case.group.meet()
        if case.group.rank == late:
            time.sleep(DELAY_SECONDS)

    assert first.cascade is not None
    [call] = call_in_a_row(case, [case.upload(first.inputs)], first.cascade, line_up)
    return call


def _difference(first: Tensor, again: Tensor | None) -> str | None:
    if again is None or (again.shape, again.dtype) != (first.shape, first.dtype):
        return "has another shape or dtype"
    if same_bytes(first, again):
        return None
    differs = (as_bytes(first) != as_bytes(again)).view(first.numel(), -1).any(1).nonzero().flatten()
    before, after = (_values(tensor)[differs] for tensor in (first, again))
    gaps = (after - before).abs()
    worst = int(gaps.nan_to_num(torch.inf, torch.inf).argmax())
    place = [int(index) for index in np.unravel_index(int(differs[worst]), first.shape)]
    return (
        f"differs in {len(differs)} of {first.numel()} elements, by up to {gaps[worst]:.3g} "
        f"({before[worst]:.6g} and then {after[worst]:.6g} at {place})"
    )


def _values(tensor: Tensor) -> Tensor:
    # Packed formats have no arithmetic, so their bytes stand in.
    is_packed = tensor.element_size() == 1 and tensor.dtype != torch.int8
    return (as_bytes(tensor) if is_packed else tensor).flatten().double()


def _fail(result: Result, unsteady: Sequence[int], difference: str) -> None:
    if result.status is not Status.PASS:
        result.notes.append(f"precision does not pass either: {result.message}")
    wrong = result.ranks if result.status is Status.FAIL else []
    result.status, result.fault, result.ranks = Status.FAIL, "nondeterministic", sorted({*unsteady, *wrong})
    result.message = f"on rank {unsteady[0]}, {difference} (not repeatable on {name_ranks(unsteady)})"
