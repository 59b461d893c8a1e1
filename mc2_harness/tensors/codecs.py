"""How the values of each number format are rounded, and turned into the bytes that a kernel receives."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import en_dtypes
import torch
from torch import Tensor

_KEPT_SCALE_BITS = -(1 << 13)
_PACKED_SCALE_FLAG = 1 << 46
_LOOKED_UP_AT_ONCE = 1 << 17


class Codec(Protocol):
    def round(self, values: Tensor) -> Tensor: ...

    def encode(self, values: Tensor) -> Tensor: ...

    def decode(self, stored: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Native:
    """A dtype that torch computes in: the host values are the stored ones."""

    dtype: torch.dtype

    def round(self, values: Tensor) -> Tensor:
        if self.dtype.is_floating_point or values.dtype == self.dtype:
            return values.to(self.dtype)
        limits = torch.iinfo(self.dtype)
        return _saturate(values, limits.min, limits.max, self.dtype)

    def encode(self, values: Tensor) -> Tensor:
        return values.to(self.dtype)

    def decode(self, stored: Tensor) -> Tensor:
        return stored


class Int4:
    """Two's complement, two values to a byte."""

    def round(self, values: Tensor) -> Tensor:
        return _saturate(values, -8, 7, torch.int8)

    def encode(self, values: Tensor) -> Tensor:
        return _pack_nibbles(values.to(torch.int8).view(torch.uint8) & 15).view(torch.int8)

    def decode(self, stored: Tensor) -> Tensor:
        return (_unpack_nibbles(stored.view(torch.uint8)).view(torch.int8) ^ 8) - 8


class PackedScale:
    """A dequantisation scale as the cube unit takes it: 19 bits of an fp32, and a flag, in an int64."""

    def round(self, values: Tensor) -> Tensor:
        return (values.float().view(torch.int32) & _KEPT_SCALE_BITS).view(torch.float32)

    def encode(self, values: Tensor) -> Tensor:
        return self.round(values).view(torch.int32).long() & 0xFFFFFFFF | _PACKED_SCALE_FLAG

    def decode(self, stored: Tensor) -> Tensor:
        return self.round(stored.view(torch.int64).int().view(torch.float32))


@dataclass(frozen=True)
class SmallFloat:
    """A float of 8 bits or fewer, converted through tables that are indexed by a bfloat16's bits.

    The tables are built on first use, because a process that forks must compute no tensors.
    """

    library_name: str
    bits: int
    stored: torch.dtype
    lowest: float
    largest: float

    def round(self, values: Tensor) -> Tensor:
        return _look_up(self._rounded, values, _table_index)

    def encode(self, values: Tensor) -> Tensor:
        codes = _look_up(self._codes, values, _table_index)
        return (_pack_nibbles(codes) if self.bits == 4 else codes).view(self.stored)

    def decode(self, stored: Tensor) -> Tensor:
        codes = stored.view(torch.uint8)
        return _look_up(self._values, _unpack_nibbles(codes) if self.bits == 4 else codes)

    @cached_property
    def _casts(self) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
        """The library's conversions from fp32 to codes and back, which are slow and do not saturate."""
        if self.stored.is_floating_point:
            return lambda v: v.to(self.stored).view(torch.uint8), lambda c: c.view(self.stored).float()
        dtype = getattr(en_dtypes, self.library_name)
        return (
            lambda v: torch.from_numpy(v.numpy().astype(dtype).view("uint8")),
            lambda c: torch.from_numpy(c.numpy().view(dtype).astype("float32")),
        )

    @cached_property
    def _values(self) -> Tensor:
        return self._casts[1](torch.arange(1 << self.bits).to(torch.uint8)).bfloat16()

    @cached_property
    def _codes(self) -> Tensor:
        every = torch.arange(1 << 16).short().view(torch.bfloat16).float()
        stays_infinite = every.isinf() & self._values.isinf().any()
        saturated = torch.where(stays_infinite, every, every.clamp(self.lowest, self.largest))
        # Quiet NaNs only: numpy warns of signalling ones.
        return self._casts[0](saturated.masked_fill(every.isnan(), torch.nan))

    @cached_property
    def _rounded(self) -> Tensor:
        return _look_up(self._values, self._codes)


def _table_index(values: Tensor) -> Tensor:
    """The upper 16 bits of each fp32, made odd if any lower bit is set, so that no value rounds twice."""
    if values.dtype == torch.bfloat16:
        return values.view(torch.int16).int().bitwise_and_(0xFFFF)
    bits = values.float().view(torch.int32)
    sticky = (bits & 0xFFFF).add_(0xFFFF)
    return sticky.bitwise_or_(bits).bitwise_right_shift_(16).bitwise_and_(0xFFFF)


def _look_up(table: Tensor, keys: Tensor, index_of: Callable[[Tensor], Tensor] = Tensor.int) -> Tensor:
    """It goes in the order of memory, and in pieces that stay in the cache."""
    if keys.ndim > 1 and not keys.is_contiguous() and keys.mT.is_contiguous():
        return _look_up(table, keys.mT, index_of).mT
    found = table.new_empty(keys.shape)
    pieces = (each.flatten().split(_LOOKED_UP_AT_ONCE) for each in (keys, found))
    for piece, out in zip(*pieces, strict=True):
        torch.index_select(table, 0, index_of(piece), out=out)
    return found


def _saturate(values: Tensor, low: int, high: int, dtype: torch.dtype) -> Tensor:
    if not values.is_floating_point():
        return values.long().clamp(low, high).to(dtype)
    clamped = values.to(torch.promote_types(values.dtype, torch.float32)).nan_to_num().clamp_(low, high)
    # The upper limit of a wide integer rounds up as a float, and would wrap.
    return clamped.to(dtype).masked_fill_(clamped >= high, high)


def _pack_nibbles(codes: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    pairs = padded.flatten().view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8).view(*padded.shape[:-1], padded.shape[-1] // 2)


def _unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)
