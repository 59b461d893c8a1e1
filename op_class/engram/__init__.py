"""These operators look up rows in a table that is split over the ranks."""

from mc2_harness.devices.entries import declare_entries
from op_class.engram import operators

__all__ = ["operators"]

declare_entries("ElasticBuffer", cpu_module=f"{__name__}.cpu_kernels", npu_module="cann_ops_transformer")
