"""Describes an operator's inputs, so that they can be drawn, stored and altered with no code per operator."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from mc2_harness.tensors.formats import E8M0, Format

# Values by input name, in logical shape and in their format's host dtype.
HostInputs = dict[str, Tensor]
# Rows and columns of an operand that share one scale; 0 stands for the whole axis.
Block = tuple[int, int]

_PIECE_ELEMENTS = 1 << 18


class Role(Enum):
    LEFT = auto()  # [..., M, K]
    RIGHT = auto()  # [..., K, N]
    ADDEND = auto()  # bias or x3
    SCALE = auto()
    OFFSET = auto()  # added to an operand before its scale
    DATA = auto()  # copied or summed, with no product
    INDEX = auto()  # the operator gives its values
    CALIBRATED = auto()  # the operator derives it from the other inputs; all ones in the probe


@dataclass(frozen=True)
class TensorSpec:
    """One input on one rank. The shape is logical: the one that the maths sees."""

    name: str
    role: Role
    shape: tuple[int, ...]
    format: Format
    range: tuple[float, float] = (-1, 1)
    transposed: bool = False
    """Stored with its last two axes swapped. The kernel gets a view in the logical shape."""
    weight: bool = False
    """Equal on all ranks under --weight_same."""
    shared: bool = False
    """Always equal on all ranks."""
    applies_to: str = ""
    """The operand that an OFFSET, or a SCALE with a block, belongs to."""
    block: Block | None = None
    """Set when it is applied to its operand element by element, not to the product. MX scales are
    [..., M, 2 * ceil(K / 64)] with block (1, 32), or [2 * ceil(K / 64), N] with block (32, 1)."""
    values: Sequence[int] = ()
    """Of an INDEX."""
    nz: bool = False
    """In the NPU's NZ layout, in graph scenes."""
    on_host: bool = False
    """The kernel takes it in host memory."""
    in_place: bool = False
    """The kernel overwrites it, so each call gets a copy."""

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """Before any packing."""
        return swapped(self.shape) if self.transposed else self.shape

    def store(self, values: Tensor) -> Tensor:
        """Host values as the contiguous tensor that lies in a kernel's memory."""
        stored = self.format.encode((values.mT if self.transposed else values).contiguous())
        return stored.unflatten(-1, (-1, 2)) if self.format is E8M0 else stored

    def load(self, stored: Tensor) -> Tensor:
        """The inverse of `store`. It may share the stored tensor's memory."""
        values = self.format.decode(stored.flatten(-2) if self.format is E8M0 else stored)
        if self.format.bits == 4:
            values = values[..., : self.stored_shape[-1]]
        return values.mT if self.transposed else values

    def view(self, stored: Tensor) -> Tensor:
        """What a kernel is given."""
        if not self.transposed:
            return stored
        return stored.transpose(-3, -2) if self.format is E8M0 else stored.mT


def swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape with its last two axes exchanged."""
    return (*shape[:-2], *shape[-2:][::-1])


def companion(specs: Mapping[str, TensorSpec], operand: str, role: Role) -> TensorSpec | None:
    """The scale or offset that applies to an operand element by element."""
    return next((spec for spec in specs.values() if spec.applies_to == operand and spec.role is role), None)


def spread(scale: Tensor, block: Block | None, shape: Sequence[int]) -> Tensor:
    """One scale per element of an operand of this shape, up to broadcasting."""
    scale = torch.atleast_2d(scale)
    for axis, size in zip((-2, -1), block or (0, 0), strict=True):
        if size > 1:
            scale = scale.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])
    return scale


def with_factors(values: Tensor, factors: Tensor, block: Block | None) -> Iterator[tuple[Tensor, Tensor]]:
    """Views that cover the values, each with its factors up to broadcasting. Quicker than `spread`."""
    height, breadth = block or (0, 0)
    for rows, of_rows in _in_blocks(values, torch.atleast_2d(factors), -2, height):
        yield from _in_blocks(rows, of_rows, -1, breadth)


def _in_blocks(values: Tensor, factors: Tensor, axis: int, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    if size <= 1:
        yield values, factors
        return
    whole, rest = divmod(values.shape[axis], size)
    blocks = torch.unflatten(values.narrow(axis, 0, whole * size), axis, (whole, size))
    yield blocks, factors.narrow(axis, 0, whole).unsqueeze(axis)
    if rest:
        yield values.narrow(axis, whole * size, rest), factors.narrow(axis, whole, 1)


def row_pieces(matrix: Tensor, multiple: int = 1) -> Iterator[Tensor]:
    """Views of a few rows each, so that wider copies of them stay in the cache."""
    row_elements = matrix.numel() // max(matrix.shape[-2], 1)
    yield from matrix.split(max(_PIECE_ELEMENTS // max(row_elements, 1) // multiple, 1) * multiple, dim=-2)
