"""These operators run a batched matmul with an all-to-all, and an all-gather or a reduce-scatter."""

from mc2_harness.devices.entries import declare_entries
from op_class.expert_bmm import operators, reduce_scatter

__all__ = ["operators", "reduce_scatter"]

declare_entries(
    "npu_alltoall_allgather_bmm",
    cpu_module=f"{__name__}.cpu_kernels",
    npu_module="mindspeed.ops.npu_all_to_all_all_gather_bmm",
)
declare_entries(
    "npu_bmm_reducescatter_alltoall",
    cpu_module=f"{__name__}.cpu_kernels",
    npu_module="mindspeed.ops.npu_bmm_reduce_scatter_all_to_all",
)
