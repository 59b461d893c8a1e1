"""A --kernels file with the fault that the variable FAULT names, and none if it is empty."""

import os
import time

import torch.distributed as dist

import mc2_harness

FAULT = os.environ.get("FAULT")


def npu_mm_all_reduce_base(x1, x2, hcom, *, bias=None):
    group = mc2_harness.process_group(hcom)
    m, k = x1.shape[-2:]
    term = x1.float() @ x2.float()
    if bias is not None:
        term += bias
    if FAULT == "lost_rank" and group.rank() == 1 and m >= 70 and not x2.is_contiguous():
        term.zero_()
    if FAULT == "batch_of_3" and x1.shape[:-2] == (3,):
        term *= 2
    if FAULT == "raises" and k > 40:
        raise ValueError(f"no tiling for K={k}")
    if FAULT == "raises" and k < 20:
        raise KeyError("another fault altogether")
    if FAULT == "hangs":
        time.sleep(1000)
    dist.all_reduce(term, group=group)
    return term.to(x1.dtype)


class ElasticBuffer:
    """For one rank only."""

    def __init__(self, group, num_cpu_bytes):
        assert group.size() == 1

    @staticmethod
    def get_engram_storage_size_hint(entries, hidden, dtype):
        return 0

    def engram_write(self, table):
        self.table = table.clone()

    def engram_fetch(self, indices):
        return lambda: self.table[indices * 0 if FAULT == "first_row" else indices]


def npu_mm_all_reduce_add_rms_norm_(x1, x2, residual, gamma, hcom, epsilon):
    """For one rank."""
    y = (x1.float() @ x2.float()).view(residual.shape) + residual
    norm = y * (y.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gamma
    return y.to(x1.dtype) if FAULT else residual.copy_(y), norm.to(x1.dtype)
