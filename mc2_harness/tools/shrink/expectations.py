"""The verdict's check of each element, as plain tensors that a script with only torch can apply."""

from typing import Any

import torch
from torch import Tensor

from mc2_harness.golden.noise import Noise
from mc2_harness.golden.values import Value
from mc2_harness.verdict import thresholds
from mc2_harness.verdict.calls import run_cascade
from mc2_harness.verdict.checks import errors_in_units
from mc2_harness.verdict.rank_case import RankCase
from mc2_harness.verdict.uploads import Upload


def expectations(case: RankCase, upload: Upload, is_probe: bool) -> dict[str, dict[str, Any]]:
    truth, cascade = case.truth(upload.host, is_probe=is_probe), run_cascade(case, upload)
    summed = [name for name, value in truth.items() if not value.is_copy and not value.lossy]
    exact = is_probe and not case.group.anyone(
        any((cascade[name].data != truth[name].data).any() for name in summed)
    )
    return {
        name: (
            _copy(value.format.encode(value.data.contiguous()).clone())
            if value.is_copy
            else _bounds(value, cascade[name].data, exact and name in summed, case.device.saturates)
        )
        | (value.part._asdict() if value.part else {})
        for name, value in truth.items()
    }


def _bounds(truth: Value, cascade: Tensor, exact: bool, saturates: bool) -> dict[str, Any]:
    unit = Noise(*truth.layers).unit
    errors = errors_in_units(cascade, truth, unit, saturates)[0]
    worst = float(errors.abs().max()) if errors.numel() else 0.0
    units = 0 if exact else max(thresholds.ELEMENT_UNITS, thresholds.TIMES_THE_CASCADE * worst)
    allowed = {
        word: errors_in_units(torch.full_like(truth.data, float(word)), truth, unit, saturates)[0] == 0
        for word in ("nan", "inf", "-inf")
    }
    tolerance = (units * unit).nan_to_num(torch.inf, torch.inf).masked_fill(~truth.data.isfinite(), 0)
    if truth.slack is not None:
        tolerance += truth.slack
    if saturates:
        tolerance[allowed["inf"] | allowed["-inf"]] = torch.inf
    return {"truth": truth.data.clone(), "tolerance": tolerance, "dtype": str(truth.format.stored), **allowed}


def _copy(tensor: torch.Tensor) -> dict[str, object]:
    # Old releases of torch load no fp8 tensor.
    return {
        "copy": tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor,
        "dtype": str(tensor.dtype),
    }
