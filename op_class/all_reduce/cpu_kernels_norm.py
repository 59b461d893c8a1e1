"""MatmulAllReduceAddRmsNorm, with MindSpeed's signatures."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mc2_harness.devices.cpu_kernels import checks, tiling
from mc2_harness.devices.cpu_kernels.checks import MAX_AXIS, absent, documented, one_of, require
from mc2_harness.devices.cpu_kernels.products import Product, plain_product
from mc2_harness.devices.cpu_kernels.quantised import AntiquantProduct, GivenTensor, Operands
from mc2_harness.devices.cpu_kernels.registration import register
from mc2_harness.tensors.formats import INT32


@register
def npu_mm_all_reduce_add_rms_norm(
    x1: Tensor,
    x2: Tensor,
    residual: Tensor,
    gamma: Tensor,
    hcom: str,
    *,
    reduce_op: str = "sum",
    epsilon: float = 1e-6,
    bias: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    dequant_scale: Tensor | None = None,
    antiquant_group_size: int = 0,
    comm_turn: int = 0,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Returns y, the sum over the ranks plus the residual, and its RMSNorm."""
    group = checks.communicator(hcom)
    one_of("reduce_op", reduce_op, "sum")
    one_of("comm_turn", comm_turn, 0)
    checks.dimensions("x1", x1, 2, 3)
    weight = GivenTensor("x2", x2)
    product: Product
    if x1.dtype == torch.int8:
        absent("with an int8 x1", antiquant_scale=antiquant_scale, antiquant_offset=antiquant_offset)
        scales = GivenTensor("pertoken_scale", None), GivenTensor("dequant_scale", dequant_scale)
        product = Operands(GivenTensor("x1", x1), weight, *scales, bias).product(float_bias_first=True)
        product.check_bias((INT32,))
        checks.documented_range("k", product.k, 1, MAX_AXIS)
        dtype = torch.bfloat16 if scales[1].needed().dtype == torch.bfloat16 else torch.float16
    elif x2.dtype == torch.int8:
        absent("unless x1 is int8", dequant_scale=dequant_scale)
        product = AntiquantProduct(x1, weight, bias, antiquant_scale, antiquant_offset, antiquant_group_size)
        product.check_bias((product.x1_format,))
        dtype = x1.dtype
    else:
        absent("unless x2 is int8", dequant_scale=dequant_scale, antiquant_scale=antiquant_scale)
        product, dtype = plain_product(x1, x2, bias), x1.dtype
    checks.dimensions("residual", residual, 3)
    batch, length, n = residual.shape
    require(
        batch * length == product.m and n == product.n, "residual must have the product's rows and columns"
    )
    checks.shaped("gamma", gamma, (n,))
    require(residual.dtype == gamma.dtype == dtype, f"residual and gamma must both be {dtype}")
    documented(product.k > 0, "k cannot be 0")
    documented(0 < epsilon < 1, f"epsilon must lie between 0 and 1, not be {epsilon}")
    y, norm = residual.new_empty(residual.shape), residual.new_empty(residual.shape)
    yield y, norm

    def finish(rows: slice, total: Tensor) -> None:
        added = total.float() + residual.flatten(0, 1)[rows]
        y.flatten(0, 1)[rows] = added
        norm.flatten(0, 1)[rows] = added / ((added * added).sum(1, keepdim=True) / n + epsilon).sqrt() * gamma

    tiles = tiling.split(product.m, product.tile_count())
    tiling.overlap(tiles, lambda rows: tiling.start_sum(product.rows(rows).to(dtype), group), finish)


def npu_mm_all_reduce_add_rms_norm_(
    x1: Tensor, x2: Tensor, residual: Tensor, gamma: Tensor, hcom: str, **keywords: Any
) -> tuple[Tensor, Tensor]:
    y, norm = npu_mm_all_reduce_add_rms_norm(x1, x2, residual, gamma, hcom, **keywords)
    return residual.copy_(y), norm
