"""Narrow views of an output's columns, whose truth costs far less than the whole product.

Where an operator is linear in the weight's columns, viewing the weight and the addends views the output.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from mc2_harness.tensors.specs import row_pieces


def in_float64(tensor: Tensor) -> Tensor:
    """torch widens fp16 three times quicker by way of fp32."""
    return (tensor.float() if tensor.dtype == torch.float16 else tensor).double()


def thin_product(left: Tensor, right: Tensor) -> Tensor:
    """BLAS is up to four times quicker with the thin side first."""
    return (right.mT.contiguous() @ left.mT).mT if right.shape[-1] < left.shape[-2] else left @ right


class View(ABC):
    @abstractmethod
    def __call__(self, tensor: Tensor) -> Tensor:
        """The view of a tensor's last axis, in float64."""


class Selection(View):
    @abstractmethod
    def columns(self, width: int) -> Tensor:
        """Which of so many columns are in view."""

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor[..., self.columns(tensor.shape[-1])].double()


class Everything(Selection):
    def columns(self, width: int) -> Tensor:
        return torch.arange(width)

    def __call__(self, tensor: Tensor) -> Tensor:
        return in_float64(tensor)


EVERYTHING = Everything()


@dataclass(frozen=True)
class Chosen(Selection):
    indices: Sequence[int]

    def columns(self, width: int) -> Tensor:
        return torch.tensor([index for index in self.indices if index < width], dtype=torch.int64)


@dataclass(frozen=True)
class Sample(Selection):
    """The first column, the last, and some at random; the same on every rank."""

    count: int

    def columns(self, width: int) -> Tensor:
        return torch.arange(width) if width <= self.count else _sampled_columns(width, self.count)


@lru_cache(maxsize=4)
def _sampled_columns(width: int, count: int) -> Tensor:
    inner = np.random.default_rng(width).choice(width - 2, count - 2, replace=False) + 1
    return torch.from_numpy(np.sort(np.concatenate([[0], inner, [width - 1]])))


class Projection(View):
    """Two sums of each row, with random integer weights. A wrong row has one chance in 2^40."""

    def __call__(self, tensor: Tensor) -> Tensor:
        width = tensor.shape[-1]
        weights = torch.from_numpy(np.random.default_rng(width).integers(1, 2**20 + 1, (width, 2))).double()
        if tensor.ndim == 1:
            return tensor.double() @ weights
        if tensor.stride(-2) == 1 and width > 1:  # stored transposed: walk it in the order of memory
            pieces = list(row_pieces(tensor.mT))
            shares = weights.split([piece.shape[-2] for piece in pieces])
            sums = [share.T @ in_float64(piece) for piece, share in zip(pieces, shares, strict=True)]
            return torch.stack(sums).sum(0).mT
        return torch.cat([thin_product(in_float64(piece), weights) for piece in row_pieces(tensor)], dim=-2)
