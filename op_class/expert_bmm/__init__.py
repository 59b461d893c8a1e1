"""An all-to-all and an all-gather, then a batched matmul."""

from mc2_harness.devices.entries import declare_entries
from op_class.expert_bmm import operators

__all__ = ["operators"]

declare_entries(
    "npu_alltoall_allgather_bmm",
    cpu_module=f"{__name__}.cpu_kernels",
    npu_module="mindspeed.ops.npu_all_to_all_all_gather_bmm",
)
