"""Ascend cards, through torch_npu."""

import importlib
import os
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2_harness import torch_compat
from mc2_harness.devices.ascend_versions import ascend_versions
from mc2_harness.devices.choice import chip_called, model_called
from mc2_harness.devices.device import Device, Kernel, MissingEntry
from mc2_harness.devices.entries import TORCH_NPU, npu_module_of
from mc2_harness.errors import InputError


class Npu(Device):
    name = "npu"
    backend = "hccl"
    compiles_in_first_run = True

    def __init__(self, local_rank: int) -> None:
        self.torch_npu = importlib.import_module("torch_npu")
        self.runtime = self.torch_npu.npu
        cards = self.runtime.device_count()
        if local_rank >= cards:
            visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
            limit = f" (ASCEND_RT_VISIBLE_DEVICES={visible})" if visible is not None else ""
            raise InputError(f"local rank {local_rank} needs a card, but only {cards} are visible{limit}")
        self.torch_device = torch.device("npu", local_rank)
        self._try_card(local_rank)
        self.chip = chip_called(self.runtime.get_device_name(local_rank))
        # Which variable switches this depends on the chip and on the release, so torch_npu is asked.
        self.saturates = not self.runtime.utils.is_support_inf_nan()
        self.model = model_called(self.runtime.get_device_name(local_rank))

    def _try_card(self, card: int) -> None:
        sent = torch.arange(256, dtype=torch.int32)
        try:
            self.runtime.set_device(card)
            returned = sent.to(self.torch_device).cpu()
        except RuntimeError as error:
            one_line = " ".join(str(error).split())
            raise InputError(f"card {card} does not work: {one_line}") from error
        if not torch.equal(sent, returned):
            raise InputError(f"card {card} does not work: data copied to it came back changed")

    def find_kernel(self, entry: str) -> Kernel:
        if entry == "npu_format_cast" and self.chip != "910D":
            # Otherwise a cast to NZ returns ND with only a warning. 910D casts without it, and refuses it.
            self.runtime.config.allow_internal_format = True
        module = npu_module_of(entry)
        try:
            kernel: Kernel = getattr(importlib.import_module(module), entry)
        except (ImportError, AttributeError) as error:
            raise MissingEntry(f"{entry} needs the package {module.partition('.')[0]}: {error}") from error
        return kernel

    def promises_graph(self, entry: str) -> bool:
        """Other packages call their C++ extensions directly, which dynamo cannot follow."""
        return npu_module_of(entry) == TORCH_NPU

    def communicator_name(self, group: ProcessGroup) -> str:
        return torch_compat.hccl_communicator_name(group)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        if left.dtype != torch.float32 or not self.runtime.matmul.allow_hf32:
            return left @ right
        self.runtime.matmul.allow_hf32 = False
        try:
            return left @ right
        finally:
            self.runtime.matmul.allow_hf32 = True

    def synchronize(self) -> None:
        self.runtime.synchronize()

    def graph_backend(self) -> Callable[..., Kernel]:
        torchair = importlib.import_module("torchair")
        backend: Callable[..., Kernel] = torchair.get_npu_backend(compiler_config=torchair.CompilerConfig())
        return backend

    def versions(self) -> dict[str, str | None]:
        return super().versions() | {"torch_npu": self.torch_npu.__version__} | ascend_versions()
