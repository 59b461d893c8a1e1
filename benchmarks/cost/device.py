"""What stands for a card in both baselines: gloo, a plain cascade, and the cpu device's fused kernel."""

import os
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from mc2_harness.devices.groups import register_group

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
HCOM = "world"


def connect(store: Path, rank: int, ranks: int) -> None:
    """Shares the cores as the harness does, so that no baseline loses by oversubscribing them."""
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(store), ranks), rank=rank, world_size=ranks)
    register_group(HCOM, dist.group.WORLD)


def load_kernel() -> Callable[..., Tensor]:
    # Imported here, because the established method's cpu launch does not pay for it.
    import op_class.all_reduce  # noqa: F401 (it declares the kernel)
    from mc2_harness.devices.cpu_kernels.library import kernels

    return kernels()["npu_mm_all_reduce_base"]


def cascade(x1: Tensor, x2: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    # Half precision is many times slower on most processors.
    term = (x1.float() @ x2.float()).to(dtype)
    if bias is not None:
        term += bias
    dist.all_reduce(term)
    return term
