"""Inputs on which nothing rounds, in any order of summation, so that a result is either exact or wrong.

Operands are dense +-1. A few k are live; all the others come in pairs whose products cancel. Sums therefore
stay small, and yet losing any k changes them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor

from mc2_harness.tensors.formats import FP32
from mc2_harness.tensors.random_inputs import Seeds, given_values
from mc2_harness.tensors.specs import HostInputs, Role, TensorSpec, companion, spread

# bf16 holds every integer up to 256, which is over ten such deviations.
DEVIATION = 24
# int8 communication holds those up to 127.
INT8_DEVIATION = 16
# Partial sums that carry it lose their units in any accumulator narrower than fp32.
HEAVY_PRODUCT = 4096
# TF32 and HF32 round it to 1.
FP32_FACTOR = 1 + 2**-12
_MEAN_SQUARE_OF_SCALE = 2.5


@dataclass(frozen=True)
class _Pairing:
    """For each k: which independent draw it repeats, and what multiplies it on either side."""

    source: Tensor
    left: Tensor
    right: Tensor


def probe_inputs(specs: Mapping[str, TensorSpec], seeds: Seeds, ranks: int) -> HostInputs:
    inputs = {
        name: _plain(spec, seeds) for name, spec in specs.items() if spec.role not in (Role.LEFT, Role.RIGHT)
    }
    for name, spec in specs.items():
        if name not in inputs:
            inputs[name] = _operand(spec, _pairing(specs, spec.product, seeds, ranks), seeds)
            _undo_dequantisation(inputs, spec, specs)
    return inputs


def _signs(shape: tuple[int, ...], stream: np.random.Generator) -> Tensor:
    count = prod(shape)
    bits = np.unpackbits(np.frombuffer(stream.bytes(count // 8 + 1), np.uint8), count=count)
    return torch.from_numpy(bits).view(torch.int8).mul_(2).sub_(1).reshape(shape)


def _plain(spec: TensorSpec, seeds: Seeds) -> Tensor:
    if spec.role in (Role.INDEX, Role.CALIBRATED):
        return given_values(spec)
    stream = seeds.of(spec)
    values = _signs(spec.shape, stream)
    if spec.role is Role.SCALE:
        values = (values + 3) // 2
    elif spec.role is Role.ADDEND:
        values *= torch.from_numpy(stream.integers(4, size=spec.shape, dtype=np.int8) == 0)
        values.view(-1)[:1] = 1  # even the shortest bias has an effect
    return values.to(spec.format.host)


def _pairing(specs: Mapping[str, TensorSpec], product: str, seeds: Seeds, ranks: int) -> _Pairing:
    left, right = (
        next(spec for spec in specs.values() if spec.role is role and spec.product == product)
        for role in (Role.LEFT, Role.RIGHT)
    )
    inner = left.shape[-1]
    has_heavy_pair = left.format.bits == 16 and inner > 2
    order = seeds.shared(f"pairs {product}").permutation(inner)
    if has_heavy_pair:
        order = np.array([0, inner - 1, *order[(order > 0) & (order < inner - 1)]])
    pairs = max((inner - _live_count(specs, ranks)) // 2, has_heavy_pair)
    first, second = order[0 : 2 * pairs : 2], order[1 : 2 * pairs : 2]

    source = np.empty(inner, np.int64)
    source[first] = source[second] = np.arange(pairs)
    source[order[2 * pairs :]] = np.arange(pairs, inner - pairs)
    left_factor, right_factor = np.ones(inner), np.ones(inner)
    right_factor[second] = -1
    if has_heavy_pair:
        right_share = 64 if right.format.bits == 16 else 1
        left_factor[[0, -1]] *= HEAVY_PRODUCT / right_share
        right_factor[[0, -1]] *= right_share
    if left.format is FP32:
        left_factor[0::2] *= FP32_FACTOR
        right_factor[1::2] *= FP32_FACTOR
    return _Pairing(*map(torch.from_numpy, (source, left_factor, right_factor)))


def _live_count(specs: Mapping[str, TensorSpec], ranks: int) -> int:
    int8_communication = any(spec.role is Role.CALIBRATED for spec in specs.values())
    variance = float(INT8_DEVIATION if int8_communication else DEVIATION) ** 2
    for spec in specs.values():
        if spec.role is Role.SCALE:
            variance /= _unit(specs[spec.applies_to]) ** 2 if spec.block else _MEAN_SQUARE_OF_SCALE
    return max(int(variance / ranks), 1)


def _unit(operand: TensorSpec) -> int:
    """The size of a dequantised operand's elements: an integer must survive division by a scale of 2."""
    return 1 if operand.format.is_float else 2


def _operand(spec: TensorSpec, pairing: _Pairing, seeds: Seeds) -> Tensor:
    is_left = spec.role is Role.LEFT
    axis = -1 if is_left != spec.transposed else -2
    shape = list(spec.stored_shape)
    inner = len(pairing.source)
    if 0 in shape:
        return torch.zeros(spec.shape, dtype=spec.format.host)
    # Where ranks join their x1 side by side, x2 holds one pairing for each of them.
    repeats = shape[axis] // inner
    draws = int(pairing.source.max()) + 1
    source = torch.cat([pairing.source + draws * repeat for repeat in range(repeats)])
    factor = (pairing.left if is_left else pairing.right).repeat(repeats).to(spec.format.host)
    shape[axis] = draws * repeats
    signs = np.take(_signs(tuple(shape), seeds.of(spec)).numpy(), source.numpy(), axis)
    stored = torch.from_numpy(signs).to(spec.format.host).mul_(factor if axis == -1 else factor[:, None])
    return stored.mT if spec.transposed else stored


def _undo_dequantisation(inputs: HostInputs, operand: TensorSpec, specs: Mapping[str, TensorSpec]) -> None:
    """Makes the pairs cancel after the operand's offset and scale, whichever blocks they lie in."""
    values = inputs[operand.name]
    if scale := companion(specs, operand.name, Role.SCALE):
        values *= spread((_unit(operand) / inputs[scale.name]).to(values.dtype), scale.block, values.shape)
    if offset := companion(specs, operand.name, Role.OFFSET):
        values -= spread(inputs[offset.name].to(values.dtype), offset.block, values.shape)
