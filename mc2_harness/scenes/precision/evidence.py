"""Keeps a failure's inputs and outputs, since a race does not come back on request."""

from collections.abc import Sequence
from pathlib import Path

import torch

from mc2_harness.verdict.calls import Call
from mc2_harness.verdict.rank_case import RankCase

CASE_BYTES = 256 << 20
RUN_BYTES = 2 << 30


def keep_evidence(case: RankCase, calls: Sequence[Call], folder: Path) -> list[str]:
    """Writes rank<r>.pt, with the `inputs` and `outputs` of each call. Returns notes for the record."""
    spent = sum(file.stat().st_size for file in folder.parent.glob("*/rank*.pt") if file.parent != folder)
    budget = min(CASE_BYTES, RUN_BYTES - spent) / case.group.size
    output_bytes = sum(tensor.nbytes for call in calls for tensor in call.outputs.values())
    input_bytes = sum(tensor.nbytes for call in calls for tensor in call.inputs.values())
    if case.group.anyone(output_bytes > budget):
        return ["its tensors are not kept: they exceed the size budget"]
    # The seed gives the inputs again, so they are the first to go.
    with_inputs = not case.group.anyone(output_bytes + input_bytes > budget)
    kept = [
        {
            "inputs": call.inputs if with_inputs else {},
            "outputs": {name: tensor.clone() for name, tensor in call.outputs.items()},
        }
        for call in calls
    ]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"rank{case.group.rank}.pt").open("wb") as file:
            torch.save(kept, file)
    except (OSError, RuntimeError) as error:
        return [f"its tensors could not be kept: {error}"]
    return [f"its {'inputs and ' if with_inputs else ''}outputs are kept in {folder}"]
