"""Seeded inputs from the ranges that a workbook gives."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mc2_harness.tensors.formats import E8M0, FP32, Format, mx_scales
from mc2_harness.tensors.specs import HostInputs, Role, TensorSpec, companion, with_factors

NON_FINITE_POSITIONS = 10
_DRAWN_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Seeds:
    """One independent stream per call, rank and tensor."""

    case: int
    call: int
    rank: int
    weight_same: bool = False

    def of(self, spec: TensorSpec, topic: str = "") -> np.random.Generator:
        return self._stream(spec.name + topic, self.rank_of(spec))

    def rank_of(self, spec: TensorSpec) -> int:
        """The rank whose values this rank gets."""
        return 0 if self.is_same_on_all_ranks(spec) else self.rank

    def is_same_on_all_ranks(self, spec: TensorSpec) -> bool:
        return spec.shared or (spec.weight and self.weight_same)

    def shared(self, topic: str) -> np.random.Generator:
        """The same on all ranks."""
        return self._stream(f"shared {topic}", 0)

    def _stream(self, name: str, rank: int) -> np.random.Generator:
        entropy = [self.case % 2**64, self.call, rank, zlib.crc32(name.encode())]
        return np.random.Generator(np.random.SFC64(entropy))


def given_values(spec: TensorSpec) -> Tensor:
    """An input that is not drawn: an index, or a scale before its calibration."""
    if spec.role is Role.INDEX:
        return torch.tensor(spec.values, dtype=spec.format.host).reshape(spec.shape)
    return torch.ones(spec.shape, dtype=spec.format.host)


def random_inputs(specs: Mapping[str, TensorSpec], seeds: Seeds) -> HostInputs:
    inputs: HostInputs = {}
    for name, spec in specs.items():
        scale = companion(specs, name, Role.SCALE)
        if spec.role in (Role.INDEX, Role.CALIBRATED):
            inputs[name] = given_values(spec)
        elif scale and scale.format is E8M0:
            inputs[name], inputs[scale.name] = _quantise_mx(_uniform(spec, FP32, seeds), spec, scale)
        elif spec.format is not E8M0 or not spec.applies_to:
            inputs[name] = _uniform(spec, spec.format, seeds)
    return inputs


def place_stated_non_finite(
    values: Tensor, spec: TensorSpec, number_format: Format, stream: np.random.Generator, seeds: Seeds
) -> None:
    """If the range holds nan or inf, a few elements take its first bound on even ranks, else its second."""
    if values.numel() and not all(map(math.isfinite, spec.range)):
        positions = torch.from_numpy(stream.integers(values.numel(), size=NON_FINITE_POSITIONS))
        bound = spec.range[0 if spec.shared else seeds.rank % 2]
        values.view(-1)[positions] = number_format.round(torch.tensor([float(bound)]))


def _uniform(spec: TensorSpec, number_format: Format, seeds: Seeds) -> Tensor:
    stream = seeds.of(spec)
    low, high = spec.range if all(map(math.isfinite, spec.range)) else (-1, 1)
    stored = torch.empty(spec.stored_shape, dtype=number_format.host)
    draw = _floats if number_format.is_float else _integers
    for piece in stored.view(-1).split(_DRAWN_AT_ONCE):
        piece.copy_(draw(len(piece), low, high, number_format, stream))
    place_stated_non_finite(stored, spec, number_format, stream, seeds)
    return stored.mT if spec.transposed else stored


def _floats(
    count: int, low: float, high: float, number_format: Format, stream: np.random.Generator
) -> Tensor:
    # Twice as quick as the generator's own floats.
    bits = stream.bit_generator.random_raw(count // 2 + 1).view(np.int32)[:count]
    drawn = torch.from_numpy(bits).float().mul_((high - low) / 2**32).add_((high + low) / 2)
    return number_format.round(drawn)


def _integers(
    count: int, low: float, high: float, number_format: Format, stream: np.random.Generator
) -> Tensor:
    """Each integer from `low` to `high` that the format holds, both ends included."""
    largest = int(number_format.largest)
    ends = math.ceil(min(low, high)), math.floor(max(low, high))
    first, last = sorted(min(max(end, -largest - 1), largest) for end in ends)
    dtype = f"int{max(number_format.bits, 16)}"
    return torch.from_numpy(stream.integers(first, last, count, dtype, endpoint=True))


def _quantise_mx(values: Tensor, spec: TensorSpec, scale: TensorSpec) -> tuple[Tensor, Tensor]:
    # An infinity would give its block a scale under which even finite values overflow fp32.
    finite = values if all(map(math.isfinite, spec.range)) else values.nan_to_num(0, 0, 0)
    scales = (
        mx_scales(finite.mT, spec.format).mT if spec.role is Role.RIGHT else mx_scales(finite, spec.format)
    )
    if scales.ndim > len(scale.shape):  # the first batch's scales serve every batch
        scales = scales[0]
    for part, factors in with_factors(values, scales.float(), scale.block):
        part.div_(factors)
    return spec.format.round(values), scales
