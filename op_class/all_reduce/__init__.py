"""These operators run a plain or quantised matmul, and then an all-reduce."""

from mc2_harness.devices.entries import declare_entries
from op_class.all_reduce import add_rms_norm, plain, quant, quant_v4, weight_quant

__all__ = ["add_rms_norm", "plain", "quant", "quant_v4", "weight_quant"]

declare_entries("npu_mm_all_reduce_base", cpu_module=f"{__name__}.cpu_kernels")
for _entry in ("npu_mm_all_reduce_add_rms_norm", "npu_mm_all_reduce_add_rms_norm_"):
    declare_entries(_entry, cpu_module=f"{__name__}.cpu_kernels_norm", npu_module=f"mindspeed.ops.{_entry}")
