"""The cpu device: real fused kernels on gloo."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2_harness import torch_compat
from mc2_harness.devices.cpu_kernels.library import kernels
from mc2_harness.devices.device import Device, Kernel, MissingEntry
from mc2_harness.devices.host_memory import allocations_filled_with


class Cpu(Device):
    name = "cpu"
    backend = "gloo"
    torch_device = torch.device("cpu")

    def find_kernel(self, entry: str) -> Kernel:
        if entry not in kernels():
            raise MissingEntry(f"the cpu device has no {entry}; give one with --kernels")
        return kernels()[entry]

    def communicator_name(self, group: ProcessGroup) -> str:
        return f"gloo_{torch_compat.group_name(group)}"

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        # A kernels file may have allowed narrower arithmetic for the whole process.
        allowed = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")
        try:
            # Half precision is many times slower on most processors.
            return (left.float() @ right.float()).to(left.dtype)
        finally:
            torch.set_float32_matmul_precision(allowed)

    def synchronize(self) -> None:
        """Every cpu kernel has finished when it returns."""

    def graph_backend(self) -> Callable[..., Kernel]:
        return torch_compat.aot_eager_backend()

    @contextmanager
    def poisoned(self, sizes: Sequence[int], byte: int) -> Iterator[None]:
        with super().poisoned(sizes, byte), allocations_filled_with(byte):
            yield
