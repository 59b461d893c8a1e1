"""These operators run a grouped matmul before or after an all-to-all with unequal blocks."""

from mc2_harness.devices.entries import declare_entries
from op_class.all_to_all_v import operators, quantised

__all__ = ["operators", "quantised"]

declare_entries("npu_alltoallv_gmm", "npu_gmm_alltoallv", cpu_module=f"{__name__}.cpu_kernels")
declare_entries(
    "npu_alltoallv_quant_gmm", "npu_quant_gmm_alltoallv", cpu_module=f"{__name__}.cpu_kernels_quantised"
)
