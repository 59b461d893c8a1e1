"""The cpu device's kernels, under the names of their NPU entries."""

from collections.abc import Callable
from functools import cache
from typing import Any

from mc2_harness.devices.cpu_kernels import (
    all_reduce,
    all_to_all,
    engram,
    gather_scatter,
    grouped,
    quant_reduce,
    routed,
    unfused,
)
from mc2_harness.devices.cpu_kernels.registration import Kernel, register

_OPERATORS: tuple[Kernel, ...] = (
    all_reduce.npu_mm_all_reduce_base,
    gather_scatter.npu_all_gather_base_mm,
    gather_scatter.npu_all_gather_quant_mm,
    gather_scatter.npu_all_gather_quant_bmm,
    gather_scatter.npu_mm_reduce_scatter_base,
    gather_scatter.npu_quant_mm_reduce_scatter,
    routed.npu_alltoallv_gmm,
    routed.npu_gmm_alltoallv,
    all_to_all.npu_matmul_all_to_all,
    all_to_all.npu_all_to_all_matmul,
    all_to_all.npu_alltoall_allgather_bmm,
    grouped.npu_grouped_mat_mul_all_reduce,
    grouped.npu_grouped_matmul,
    quant_reduce.quant_all_reduce,
    quant_reduce.quant_reduce_scatter,
    engram.engram_fetch,
    engram.engram_fetch_grad,
    unfused.npu_quant_matmul,
    unfused.npu_weight_quant_batchmatmul,
)


@cache
def kernels() -> dict[str, Callable[..., Any]]:
    """Every entry by name. The first call registers the operators as `torch.ops.mc2_cpu`."""
    operators = {kernel.__name__: register(kernel) for kernel in _OPERATORS}
    plain = (unfused.npu_format_cast, unfused.npu_trans_quant_param, engram.ElasticBuffer)
    return {**operators, **{each.__name__: each for each in plain}}
