"""Mixture of experts: tokens go to their experts' ranks, and the results come back."""

from mc2_harness.devices.entries import declare_entries
from op_class.moe import combine, dispatch

__all__ = ["combine", "dispatch"]

declare_entries("npu_moe_distribute_dispatch_v2", cpu_module=f"{__name__}.cpu_kernels_dispatch")
declare_entries(
    "npu_moe_distribute_combine_v2",
    "npu_moe_distribute_combine_add_rms_norm",
    cpu_module=f"{__name__}.cpu_kernels_combine",
)
