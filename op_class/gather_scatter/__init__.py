"""These operators run an all-gather before a matmul, or a reduce-scatter after a matmul."""

from mc2_harness.devices.entries import declare_entries
from op_class.gather_scatter import (
    all_gather,
    all_gather_batches,
    all_gather_v2,
    reduce_scatter,
    reduce_scatter_v2,
)

__all__ = ["all_gather", "all_gather_batches", "all_gather_v2", "reduce_scatter", "reduce_scatter_v2"]

declare_entries(
    "npu_all_gather_base_mm",
    "npu_all_gather_quant_mm",
    "npu_all_gather_quant_bmm",
    "npu_mm_reduce_scatter_base",
    "npu_quant_mm_reduce_scatter",
    cpu_module=f"{__name__}.cpu_kernels",
)
