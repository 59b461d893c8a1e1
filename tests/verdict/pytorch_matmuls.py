"""npu_mm_all_reduce_base on PyTorch's own low-precision CPU matmuls, which nobody here wrote."""

import torch
import torch.distributed as dist

from mc2_harness import process_group
from mc2_harness.tensors.formats import INT4


def npu_mm_all_reduce_base(x1, x2, hcom, *, bias=None, **options):
    if "antiquant_scale" not in options:
        term = x1 @ x2 if x1.element_size() > 1 else _quantised(x1, x2, bias, **options)
    elif options.get("x2_dtype") == INT4.code:
        term = _int4_weight(x1, x2, **options)
    else:
        term = torch._weight_int8pack_mm(x1, x2.t().contiguous(), options["antiquant_scale"].flatten())
    if bias is not None and x1.element_size() > 1:
        term += bias
    dist.all_reduce(term, group=process_group(hcom))
    return term


def _quantised(x1, x2, bias, dequant_scale, pertoken_scale, y_dtype=None):
    if x1.dtype != torch.int8:
        return torch._scaled_mm(x1, x2, pertoken_scale[:, None], dequant_scale[None], out_dtype=y_dtype)
    sums = torch._int_mm(x1, x2) + (0 if bias is None else bias)
    out = torch.bfloat16 if dequant_scale.dtype == torch.bfloat16 else torch.half
    return (sums * pertoken_scale[:, None] * dequant_scale.float()).to(out)


def _int4_weight(x1, x2, antiquant_scale, antiquant_group_size, x2_dtype):
    packed = torch._convert_weight_to_int4pack_for_cpu(INT4.decode(x2.t()).int() + 8, 1)
    scales_and_zeros = torch.stack([antiquant_scale, torch.zeros_like(antiquant_scale)], -1)
    return torch._weight_int4pack_mm_for_cpu(x1, packed, antiquant_group_size, scales_and_zeros.contiguous())
