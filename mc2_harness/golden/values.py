"""What goldens compute with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mc2_harness.tensors.formats import Format
from mc2_harness.tensors.specs import Block

T = TypeVar("T")


class Inputs(Generic[T]):
    """A call's inputs by name: `x.x1`, `x["x1"]`, or `x.get("bias")` for one that may be absent."""

    def __init__(self, by_name: Mapping[str, T], prepared: Any = None) -> None:
        self.by_name = dict(by_name)
        self.prepared = prepared
        """What the operator's `prepare` gave; only `fused` has it."""

    def __getattr__(self, name: str) -> T:
        if name not in self.by_name:
            raise AttributeError(f"the operator declares no input called {name}")
        return self.by_name[name]

    def __getitem__(self, name: str) -> T:
        return self.by_name[name]

    def get(self, name: str) -> T | None:
        return self.by_name[name] if name in self.by_name else None  # noqa: SIM401 (tracing watches [])

    def given(self, *names: str) -> dict[str, T]:
        """Those that are present, as keywords. Old releases lack some, so none is passed at its default."""
        return {name: self.by_name[name] for name in names if name in self.by_name}


class Index:
    """Row numbers that an operator works out on the host. They go to a device once: the cascade is timed."""

    def __init__(self, numbers: ArrayLike) -> None:
        self.host = torch.from_numpy(np.array(numbers, dtype=np.int64))
        self._copies: dict[torch.device, Tensor] = {}

    def to_device_of(self, tensor: Tensor) -> Tensor:
        if tensor.device not in self._copies:
            self._copies[tensor.device] = self.host.to(tensor.device)
        return self._copies[tensor.device]


def as_index(numbers: Index | ArrayLike) -> Index:
    return numbers if isinstance(numbers, Index) else Index(numbers)


class Part(NamedTuple):
    """The rows of an output that are defined. A kernel may leave anything in the others."""

    rows: Tensor
    capacity: int


@dataclass(frozen=True)
class Value:
    """A tensor as one interpreter of a golden holds it. Goldens only pass it on, or `map` it."""

    data: Tensor
    format: Format
    """What it would be on the device."""
    block: Block | None = None
    """Of a scale or an offset, as in its TensorSpec."""
    layers: tuple[Tensor, ...] = ()
    """What the interpreter knows about each element, such as its noise; shaped like the data."""
    depth: int = 0
    """How many products each element sums."""
    width: int | None = None
    """The length of the last axis, when the data holds only a view of it."""
    lossy: bool = False
    """Whether no device can give it exactly, whatever the inputs."""
    shares_noise: bool = False
    """Whether the errors of a whole row may have one cause, as after a normalisation."""
    part: Part | None = None
    """Where the data lies in a kernel's output, if that has more rows."""
    slack: Tensor | None = None
    """Of an output: the error that the kernel's declared arithmetic may cause, beside its noise."""

    def map(self, rearrange: Callable[[Tensor], Tensor]) -> "Value":
        """Reshapes, slices or permutes it. Tracing refuses a function that computes."""
        return replace(self, data=rearrange(self.data), layers=tuple(map(rearrange, self.layers)))

    def map_rows(self, move: Callable[[Tensor], Tensor]) -> "Value":
        """Like `map` along the first axis, but with one call for data and layers together."""
        if not self.layers:
            return self.map(move)
        data, *layers = move(torch.stack([self.data, *self.layers], dim=1)).unbind(1)
        return replace(self, data=data, layers=tuple(layers))

    @property
    def is_copy(self) -> bool:
        """Whether the truth only moved it, so that a kernel must give the same bits."""
        return self.data.dtype != torch.float64

    @property
    def shape(self) -> tuple[int, ...]:
        """On the device, before any packing."""
        return (*self.data.shape[:-1], self.data.shape[-1] if self.width is None else self.width)


Outputs = dict[str, Value]
