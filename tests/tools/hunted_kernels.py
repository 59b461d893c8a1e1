"""A --kernels file with the fault that the variable FAULT names, and none if it is empty."""

import os

import torch.distributed as dist

import mc2_harness

FAULT = os.environ.get("FAULT")
shapes = set()


def npu_mm_all_reduce_base(x1, x2, hcom, *, bias=None):
    group = mc2_harness.process_group(hcom)
    shapes.add(x1.shape)
    term = (x1.nan_to_num(0) if FAULT == "drops_nan" else x1).float() @ x2.float()
    if bias is not None:
        term += bias
    if FAULT == "global_rank" and group.rank() != dist.get_rank():
        term *= 2
    if FAULT == "third_shape" and len(shapes) == 3:
        term *= 2
    dist.all_reduce(term, group=group)
    return term.to(x1.dtype)
