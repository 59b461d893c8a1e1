"""What the harness needs from the machine that runs the kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

# As fp16, bf16 or fp32 this is a huge finite number, which no computation gives by accident.
POISON_BYTE = 0x7B
# As every float that has a NaN, this is one. A multiplication by 0 hides a finite number, but not this.
NAN_BYTE = 0xFF

Kernel = Callable[..., Any]


class MissingEntry(Exception):
    """No installed package has this kernel, or has it in the form that the scene needs."""


class Device(ABC):
    name: ClassVar[str]
    backend: ClassVar[str]
    torch_device: torch.device
    chip: str | None = None
    """910B, 910C, 910D, 310P, or a name that we do not know. The cpu has none."""
    model: str | None = None
    """950PR or 950DT, where the card's name tells."""
    saturates: bool = False
    """Whether an overflow gives the largest finite number in place of infinity."""
    compiles_in_first_run: ClassVar[bool] = False
    """Whether a graph's first run finishes its compilation. Such a run does not wait for the kernel."""

    @abstractmethod
    def find_kernel(self, entry: str) -> Kernel:
        """Raises MissingEntry, naming the package that is needed."""

    @abstractmethod
    def communicator_name(self, group: ProcessGroup) -> str:
        """The `hcom` argument of the kernels. Every member must call this."""

    @abstractmethod
    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """The unfused product, accumulated in full fp32."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def graph_backend(self) -> Callable[..., Kernel]:
        """For torch.compile."""

    def promises_graph(self, entry: str) -> bool:
        return True

    def versions(self) -> dict[str, str | None]:
        return {"torch": torch.__version__}

    @contextmanager
    def poisoned(self, sizes: Sequence[int], byte: int) -> Iterator[None]:
        """Fills the free memory that allocations of these sizes will get, so that no old result is in it."""
        blocks = [torch.full((size,), byte, dtype=torch.uint8, device=self.torch_device) for size in sizes]
        del blocks
        yield
