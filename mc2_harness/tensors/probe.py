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

from mc2_harness.tensors.formats import FP32, Format
from mc2_harness.tensors.random_inputs import Seeds, given_values
from mc2_harness.tensors.specs import HostInputs, Role, TensorSpec, companion, with_factors

# bf16 holds every integer up to 256, which is over ten such deviations.
DEVIATION = 24
# A second product multiplies the sums again, and must not overflow fp16.
CHAIN_DEVIATION = 8
# Sums this small do not saturate a softmax or an activation.
GENTLE_DEVIATION = 1
# int8 communication holds those up to 127.
INT8_DEVIATION = 16
# Partial sums that carry it lose their units in any accumulator narrower than fp32.
HEAVY_PRODUCT = 4096
# TF32 and HF32 round it to 1.
FP32_FACTOR = 1 + 2**-12
_MEAN_SQUARE_OF_SCALE = 2.5
# So many elements of a sparse weight's column are not 0, on average.
_SPARSE_COLUMN = 4
# A kernel that declares split-k must sum at least so many k in fp32 before it rounds.
SHORTEST_SPLIT = 32
# With partners at most about this far apart, the sum of any part of K is small enough for bf16.
_PARTNER_DISTANCE = 256


@dataclass(frozen=True)
class Recipe:
    """The verdict uses the default. Diagnosis leaves things out, to see which one a fault needs."""

    deviation: float = DEVIATION
    """Of the sums, at most."""
    demands_precision: bool = True
    neutral: tuple[Role, ...] = ()
    """Scales become 1, and addends and offsets 0."""
    has_sparse_weights: bool = False
    """Whether a weight that meets a computed value is mostly 0, so that a later addend stands out."""
    splits_k: bool = False
    """Whether the sums of parts of K must be exact in 16 bits too."""


@dataclass(frozen=True)
class _Pairing:
    """For each k: which independent draw it repeats, and what multiplies it on either side."""

    source: Tensor
    left: Tensor
    right: Tensor


def probe_inputs(
    specs: Mapping[str, TensorSpec], products: Mapping[str, str], seeds: Seeds, ranks: int, recipe: Recipe
) -> HostInputs:
    """Inputs that have one label in `products` are multiplied. Other operands are plain +-1."""
    operands = {name: spec for name, spec in specs.items() if spec.role in (Role.LEFT, Role.RIGHT)}
    inputs: HostInputs = {}
    live = _live_count(specs, ranks, recipe.deviation)
    for left in (spec for spec in operands.values() if spec.role is Role.LEFT and spec.name in products):
        label = products[left.name]
        rights = [
            spec for name, spec in operands.items() if products.get(name) == label and _pairs_with(left, spec)
        ]
        if rights:
            order = seeds.shared(f"pairs {label}").permutation(left.shape[-1])
            demanded = (left.format, rights[0].format) if recipe.demands_precision else None
            partner = len(order) - 1
            if recipe.splits_k:
                partner = min(partner, SHORTEST_SPLIT - 1)
                order = _near_partners(order, live)
                # Where ranks join their x1, a part of K can end between any two k.
                demanded = demanded if rights[0].shape[-2] == len(order) else None
            pairing = _pairing(order, live, demanded, partner)
            inputs |= {spec.name: _operand(spec, pairing, seeds) for spec in (left, *rights)}
    inputs |= {name: _plain(spec, seeds, recipe) for name, spec in specs.items() if name not in inputs}
    for spec in operands.values():
        _undo_dequantisation(inputs, spec, specs)
    return inputs


def _pairs_with(left: TensorSpec, right: TensorSpec) -> bool:
    is_matrix = right.role is Role.RIGHT and len(right.shape) > 1 < len(left.shape)
    return is_matrix and right.shape[-2] % max(left.shape[-1], 1) == 0


def _signs(shape: tuple[int, ...], stream: np.random.Generator) -> Tensor:
    count = prod(shape)
    bits = np.unpackbits(np.frombuffer(stream.bytes(count // 8 + 1), np.uint8), count=count)
    return torch.from_numpy(bits).view(torch.int8).mul_(2).sub_(1).reshape(shape)


def _plain(spec: TensorSpec, seeds: Seeds, recipe: Recipe) -> Tensor:
    if spec.role in (Role.INDEX, Role.CALIBRATED):
        return given_values(spec)
    if spec.role in recipe.neutral:
        return torch.full(spec.shape, int(spec.role is Role.SCALE), dtype=spec.format.host)
    stream = seeds.of(spec)
    values = _signs(spec.shape, stream)
    if spec.role is Role.SCALE:
        values = (values + 3) // 2
        # Even a single scale has an effect, and differs from its neighbour's.
        values.view(-1)[:1] = 2 - seeds.rank_of(spec) % 2
    elif spec.role is Role.ADDEND:
        values *= torch.from_numpy(stream.integers(4, size=spec.shape, dtype=np.int8) == 0)
        values.view(-1)[:1] = 1
    elif spec.role is Role.RIGHT and recipe.has_sparse_weights and len(spec.shape) > 1:
        is_kept = stream.random(spec.shape, np.float32) * spec.shape[-2] < _SPARSE_COLUMN
        values *= torch.from_numpy(is_kept.view(np.int8))
    return values.to(spec.format.host)


def _live_count(specs: Mapping[str, TensorSpec], ranks: int, deviation: float) -> int:
    square_of_scale = _MEAN_SQUARE_OF_SCALE
    if any(spec.role is Role.CALIBRATED for spec in specs.values()):
        # int8 has no room to spare where all of an element's scales are 2.
        deviation, square_of_scale = min(deviation, INT8_DEVIATION), 2**2
    variance = deviation**2
    for spec in specs.values():
        if spec.role is Role.SCALE:
            variance /= _unit(specs[spec.applies_to]) ** 2 if spec.block else square_of_scale
    return max(int(variance / ranks), 1)


def _unit(operand: TensorSpec) -> int:
    """The size of a dequantised operand's elements: an integer must survive division by a scale of 2."""
    return 1 if operand.format.is_float else 2


def _near_partners(order: np.ndarray, live: int) -> np.ndarray:
    """Reorders the k: those of the first split, the other paired ones roughly ascending, and the live."""
    later = order[order >= SHORTEST_SPLIT]
    paired, unpaired = np.split(later, [max(len(later) - live, 0)])
    jitter = np.linspace(
        0, _PARTNER_DISTANCE, len(paired)
    )  # They are in random order, so this is random too.
    return np.concatenate([order[order < SHORTEST_SPLIT], paired[np.argsort(paired + jitter)], unpaired])


def _pairing(order: np.ndarray, live: int, demanded: tuple[Format, Format] | None, partner: int) -> _Pairing:
    """Pairs up the k in this order, until `live` are left.

    `demanded` holds the operands' formats. The heavy pair is then k = 0 and `partner`.
    """
    inner = len(order)
    special = _demanding_pairs(*demanded)[: max(inner - 1, 0) // 2] if demanded else []
    if special:
        order = np.array([0, partner, *order[(order > 0) & (order != partner)]])
    pairs = max((inner - live) // 2, len(special))
    first, second = order[0 : 2 * pairs : 2], order[1 : 2 * pairs : 2]

    source = np.empty(inner, np.int64)
    source[first] = source[second] = np.arange(pairs)
    source[order[2 * pairs :]] = np.arange(pairs, inner - pairs)
    left, right = np.ones(inner), np.ones(inner)
    for pair, (left_factors, right_factors) in enumerate(special):
        members = [first[pair], second[pair]]
        left[members], right[members] = left_factors, right_factors
    right[second] *= -1
    if demanded and demanded[0] is FP32:
        left[0::2] *= FP32_FACTOR
        right[1::2] *= FP32_FACTOR
    return _Pairing(*map(torch.from_numpy, (source, left, right)))


def _demanding_pairs(left: Format, right: Format) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """The factors, on either side, of pairs that only full precision gets right."""
    if left.bits != 16:
        return []
    share = 64 if right.bits == 16 else 1
    heavy = ((HEAVY_PRODUCT // share, HEAVY_PRODUCT // share), (share, share))
    # These two differ in the format's last bit, so an operand that is narrowed loses their difference.
    neighbours = (2**left.mantissa_bits + 1, 2**left.mantissa_bits)
    return [heavy, (neighbours, (1, 1)), *([((1, 1), neighbours)] if right is left else [])]


def _operand(spec: TensorSpec, pairing: _Pairing, seeds: Seeds) -> Tensor:
    is_left = spec.role is Role.LEFT
    axis = -1 if is_left != spec.transposed else -2
    shape = list(spec.stored_shape)
    if 0 in shape:
        return torch.zeros(spec.shape, dtype=spec.format.host)
    # Where ranks join their x1 side by side, x2 holds one pairing for each of them.
    repeats = shape[axis] // len(pairing.source)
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
        inverse = (_unit(operand) / inputs[scale.name]).to(values.dtype)
        for part, factors in with_factors(values, inverse, scale.block):
            part.mul_(factors)
    if offset := companion(specs, operand.name, Role.OFFSET):
        for part, offsets in with_factors(values, inputs[offset.name].to(values.dtype), offset.block):
            part.sub_(offsets)
