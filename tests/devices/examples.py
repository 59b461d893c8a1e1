"""Calls of the cpu kernels on four ranks, each with its answer worked out locally in float64."""

from dataclasses import dataclass
from functools import partial

import torch

from mc2_harness.tensors.formats import FORMATS

W = 4
RANKS = range(W)
EXAMPLES = {}


@dataclass
class Example:
    entry: str
    args: tuple
    keywords: dict
    expected: list
    """One (float64 values, dtype) or None for each output."""


def example(*variants):
    """Registers a function of (rank, *variant) once for each variant."""

    def register(function):
        for variant in variants or [()]:
            name = "-".join(map(str, (function.__name__, *variant)))
            EXAMPLES[name] = partial(lambda variant, rank: function(rank, *variant), variant)
        return function

    return register


def draw(seed, name, *shape, low=-6.0, high=6.0):
    """Values that the format holds exactly, as float64."""
    uniform = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
    return FORMATS[name].round(low + (high - low) * uniform).double()


def draw_scale(seed, name, *shape):
    return draw(seed, name, *shape, low=0.1, high=2.5)


def store(name, values, transposed=False):
    fmt = FORMATS[name]
    return (
        fmt.encode(values.t().contiguous().to(fmt.host)).t()
        if transposed
        else fmt.encode(values.to(fmt.host))
    )


def code(name):
    return FORMATS[name].code


def dtype(name):
    return FORMATS[name].stored
