"""These operators run a matmul before or after an all-to-all with equal blocks."""

from mc2_harness.devices.entries import declare_entries
from op_class.all_to_all import operators, quantised

__all__ = ["operators", "quantised"]

declare_entries("npu_matmul_all_to_all", "npu_all_to_all_matmul", cpu_module=f"{__name__}.cpu_kernels")
declare_entries(
    "npu_quant_matmul_all_to_all",
    "npu_all_to_all_quant_matmul",
    cpu_module=f"{__name__}.cpu_kernels_quantised",
)
