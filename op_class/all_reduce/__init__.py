"""A matmul, plain or quantised, then an all-reduce."""

from mc2_harness.devices.entries import declare_entries
from op_class.all_reduce import plain, quant, quant_v4, weight_quant

__all__ = ["plain", "quant", "quant_v4", "weight_quant"]

declare_entries("npu_mm_all_reduce_base", cpu_module=f"{__name__}.cpu_kernels")
