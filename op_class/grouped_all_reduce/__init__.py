"""This operator runs a matmul for each group of rows, and then an all-reduce."""

from mc2_harness.devices.entries import declare_entries
from op_class.grouped_all_reduce import operators

__all__ = ["operators"]

declare_entries(
    "npu_grouped_mat_mul_all_reduce",
    cpu_module=f"{__name__}.cpu_kernels",
    npu_module="mindspeed.ops.npu_grouped_mat_mul_all_reduce",
)
