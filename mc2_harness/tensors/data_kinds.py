"""Draws a call's inputs as one of the kinds of data that choose their own ranges."""

from collections.abc import Mapping

from torch import Tensor

from mc2_harness.tensors.edge_data import edge_values
from mc2_harness.tensors.model_data import model_values
from mc2_harness.tensors.products import Headroom
from mc2_harness.tensors.random_inputs import Seeds, given_values, place_stated_non_finite
from mc2_harness.tensors.specs import HostInputs, TensorSpec


def draw_inputs(kind: str, specs: Mapping[str, TensorSpec], seeds: Seeds, headroom: Headroom) -> HostInputs:
    """`normal`, `outliers` or `edges`. Of the stated ranges, they follow only a nan or an inf."""
    if kind == "edges":
        drawn = edge_values(specs, seeds, headroom)
    else:
        drawn = model_values(specs, seeds, headroom, outliers=kind == "outliers")
    inputs = {spec.name: _rounded(spec, values, seeds) for spec, values in drawn}
    return {name: inputs[name] if name in inputs else given_values(spec) for name, spec in specs.items()}


def _rounded(spec: TensorSpec, values: Tensor, seeds: Seeds) -> Tensor:
    number_format = spec.format
    if number_format.is_float:
        saturated = values.clamp(-number_format.largest, number_format.largest)
        values = saturated.where(values.isfinite(), values)
    elif values.is_floating_point():
        values = values.round()
    rounded = number_format.round(values.contiguous())
    place_stated_non_finite(rounded, spec, number_format, seeds.of(spec, "stated"), seeds)
    return rounded
