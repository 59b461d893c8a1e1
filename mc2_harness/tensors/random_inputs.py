"""Seeded inputs from the ranges that a workbook gives."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mc2_harness.tensors.formats import E8M0, FP32, Format, mx_scales
from mc2_harness.tensors.specs import HostInputs, Role, TensorSpec, companion, spread

NON_FINITE_POSITIONS = 10
_DRAWN_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Seeds:
    """One independent stream per call, rank and tensor."""

    case: int
    call: int
    rank: int
    weight_same: bool = False

    def of(self, spec: TensorSpec) -> np.random.Generator:
        return self._stream(spec.name, self.rank_of(spec))

    def rank_of(self, spec: TensorSpec) -> int:
        """The rank whose values this rank gets."""
        return 0 if spec.shared or (spec.weight and self.weight_same) else self.rank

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


def _uniform(spec: TensorSpec, number_format: Format, seeds: Seeds) -> Tensor:
    stream = seeds.of(spec)
    finite = all(map(math.isfinite, spec.range))
    low, high = spec.range if finite else (-1, 1)
    stored = torch.empty(spec.stored_shape, dtype=number_format.host)
    flat = stored.view(-1)
    for piece in flat.split(_DRAWN_AT_ONCE):
        # Twice as quick as the generator's own floats.
        bits = stream.bit_generator.random_raw(len(piece) // 2 + 1).view(np.int32)[: len(piece)]
        drawn = torch.from_numpy(bits).float().mul_((high - low) / 2**32).add_((high + low) / 2)
        piece.copy_(number_format.round(drawn))
    if not finite and len(flat):
        positions = torch.from_numpy(stream.integers(len(flat), size=NON_FINITE_POSITIONS))
        flat[positions] = number_format.round(
            torch.tensor([float(spec.range[0 if spec.shared else seeds.rank % 2])])
        )
    return stored.mT if spec.transposed else stored


def _quantise_mx(values: Tensor, spec: TensorSpec, scale: TensorSpec) -> tuple[Tensor, Tensor]:
    # An infinity would give its block a scale under which even finite values overflow fp32.
    finite = values if all(map(math.isfinite, spec.range)) else values.nan_to_num(0, 0, 0)
    scales = (
        mx_scales(finite.mT, spec.format).mT if spec.role is Role.RIGHT else mx_scales(finite, spec.format)
    )
    if scales.ndim > len(scale.shape):  # the first batch's scales serve every batch
        scales = scales[0]
    return spec.format.round(values / spread(scales.float(), scale.block, values.shape)), scales
