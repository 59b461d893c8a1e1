"""Changes inputs by role. Diagnosis tries these as causes, and the selftest seeds them as faults."""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from mc2_harness.tensors.formats import FP32
from mc2_harness.tensors.specs import HostInputs, Role, TensorSpec, companion, swapped

Specs = Mapping[str, TensorSpec]

# What a rank sends into its share of the result.
ROWS = (Role.LEFT, Role.DATA)
TERMS = (*ROWS, Role.ADDEND)


def altered(
    specs: Specs, inputs: HostInputs, roles: Collection[Role], alter: Callable[[Tensor, TensorSpec], Tensor]
) -> HostInputs:
    return inputs | {name: alter(inputs[name], spec) for name, spec in specs.items() if spec.role in roles}


def zeroed(specs: Specs, inputs: HostInputs, roles: Collection[Role]) -> HostInputs:
    return altered(specs, inputs, roles, lambda values, _: torch.zeros_like(values))


def taken_from(specs: Specs, inputs: HostInputs, other: HostInputs, roles: Collection[Role]) -> HostInputs:
    """An input to which another routing gives another shape stays as it is."""
    fitting = {name: values for name, values in other.items() if values.shape == inputs[name].shape}
    return altered(specs, inputs, roles, lambda own, spec: fitting.get(spec.name, own))


def without_inner(specs: Specs, inputs: HostInputs, lost: slice) -> HostInputs:
    """As if those k were left out of every product."""
    # Only the weight is sure to hold the whole of K, but under an offset its zero is no zero.
    on_left = any(companion(specs, name, Role.OFFSET) for name in specs)

    def erase(values: Tensor, _: TensorSpec) -> Tensor:
        values = values.clone()
        (values if on_left else values.mT)[..., lost] = 0
        return values

    return altered(specs, inputs, [Role.LEFT if on_left else Role.RIGHT], erase)


def misread(values: Tensor, spec: TensorSpec) -> Tensor:
    """The matrix that its memory holds for a reader who is wrong about its transposition."""
    return values.mT.reshape(spec.shape) if spec.transposed else values.reshape(swapped(spec.shape)).mT


def nibbles_swapped(values: Tensor, spec: TensorSpec) -> Tensor:
    stored: Tensor = values.mT if spec.transposed else values
    if spec.format.bits != 4 or stored.shape[-1] % 2:
        return values
    stored = stored.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    return stored.mT if spec.transposed else stored


def next_expert(values: Tensor, _: TensorSpec) -> Tensor:
    return values.roll(1, 0) if values.ndim == 3 else values


def narrowed(values: Tensor, mantissa_bits: int, truncate: bool = False) -> Tensor:
    """Rounded to so many mantissa bits, in the same dtype."""
    if not values.is_floating_point():
        return values
    wide, dropped = values.float(), FP32.mantissa_bits - mantissa_bits
    bits = wide.view(torch.int32)
    if not truncate:
        # Adds just under half a step, or half a step to an odd value, so that ties go to the even one.
        bits = (bits >> dropped).bitwise_and_(1).add_(bits).add_(2 ** (dropped - 1) - 1)
    return wide.where(wide.isnan(), (bits & -(2**dropped)).view(torch.float32)).to(values.dtype)
