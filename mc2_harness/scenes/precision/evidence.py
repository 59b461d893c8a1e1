"""Keeps a failure's inputs and outputs, since a race does not come back on request."""

from collections.abc import Sequence
from pathlib import Path

import torch

from mc2_harness.captures.kept import KEPT_FILES
from mc2_harness.golden.views import EVERYTHING, Chosen, Selection
from mc2_harness.verdict.call_checks import sample_of
from mc2_harness.verdict.calls import Call, adds_something, is_large
from mc2_harness.verdict.rank_case import RankCase

CASE_BYTES = 256 << 20
RUN_BYTES = 2 << 30


def keep_evidence(case: RankCase, calls: Sequence[Call], folder: Path) -> list[str]:
    """Writes rank<r>.pt, with each call's inputs, outputs and expected outputs. Returns notes."""
    calls = [call for call in calls if adds_something(case, call)]
    files = (file for pattern in ("rank*.pt", KEPT_FILES) for file in folder.parent.glob(f"*/{pattern}"))
    spent = sum(file.stat().st_size for file in files if file.parent != folder)
    budget = min(CASE_BYTES, RUN_BYTES - spent) / (case.group.size * case.operator.subgroups)
    output_bytes = sum(tensor.nbytes for call in calls for tensor in call.outputs.values())
    # Each expected value takes 8 bytes, and an output at least 2. A large case has few of them.
    output_bytes *= 1 if is_large(case) else 5
    input_bytes = sum(tensor.nbytes for call in calls for tensor in call.inputs.values())
    if case.group.anyone(output_bytes > budget):
        return ["its tensors are not kept: they exceed the size budget"]
    # The seed gives the inputs again, so they are the first to go.
    with_inputs = not case.group.anyone(output_bytes + input_bytes > budget)
    kept = [
        {
            "inputs": call.inputs if with_inputs else {},
            "outputs": {name: tensor.clone() for name, tensor in call.outputs.items()},
            **_expected(case, call),
        }
        for call in calls
    ]
    # `replay` reads these. They are written apart, since rank<r>.pt is a pickle.
    own = next((call.inputs for call in calls if not call.is_probe), None) or case.random_inputs()
    own_bytes = output_bytes + input_bytes * with_inputs + sum(tensor.nbytes for tensor in own.values())
    keep_inputs = None if case.group.anyone(own_bytes > budget) else case.keep_inputs
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"rank{case.group.first + case.group.rank}.pt").open("wb") as file:
            torch.save(kept, file)
        if keep_inputs:
            keep_inputs(folder, own)
    except (OSError, RuntimeError) as error:
        return [f"its tensors could not be kept: {error}"]
    return [f"its {'inputs and ' if with_inputs or keep_inputs else ''}outputs are kept in {folder}"]


def _expected(case: RankCase, call: Call) -> dict[str, dict[str, torch.Tensor]]:
    """A large case has them only in the columns that `expected_columns` lists."""
    view: Selection = EVERYTHING
    if is_large(case):
        view = call.view if isinstance(call.view, Chosen) else sample_of(case)
    truth = case.in_round(call.routing_round).truth(call.inputs, view, with_noise=False)
    return {
        "expected": {name: value.data.clone() for name, value in truth.items()},
        "expected_columns": {name: view.columns(value.width) for name, value in truth.items() if value.width},
    }
