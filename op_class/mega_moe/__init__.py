"""A whole mixture-of-experts layer in one kernel: dispatch, two grouped matmuls, and combine."""

from mc2_harness.devices.entries import declare_entries
from op_class.mega_moe import operators

__all__ = ["operators"]

declare_entries(
    "mega_moe",
    "get_symm_buffer_for_mega_moe",
    cpu_module=f"{__name__}.cpu_kernels",
    npu_module="cann_ops_transformer.ops",
)
