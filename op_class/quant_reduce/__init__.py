"""These operators dequantise a tensor and sum it over the ranks. They have no matmul."""

from mc2_harness.devices.entries import declare_entries
from op_class.quant_reduce import operators

__all__ = ["operators"]

declare_entries(
    "quant_all_reduce",
    "quant_reduce_scatter",
    cpu_module=f"{__name__}.cpu_kernels",
    npu_module="cann_ops_transformer.ops",
)
