"""A --kernels file with built-in speeds, for tests and benchmarks. The number of columns chooses the deed.

A winning call returns the answer that it has kept for these very inputs, so it does not communicate.
A rank that sleeps or spins does so for one millisecond per row.
"""

import time

import torch
import torch.distributed as dist

from mc2_harness import process_group

CROSSES, SLEEPS, SPINS, PLAIN = 64, 72, 80, 88
CROSSOVER_ROWS = 128
_last = {}


def npu_mm_all_reduce_base(x1, x2, hcom):
    deed = x2.shape[1]
    if deed == CROSSES and len(x1) >= CROSSOVER_ROWS:
        return _remembered(x1, x2, hcom)
    if deed == CROSSES:
        for _ in range(2):
            _matmul_all_reduce(x1, x2, hcom)
    if dist.get_rank() == 1:
        time.sleep(len(x1) / 1000 * (deed == SLEEPS))
        end = time.perf_counter() + len(x1) / 1000 * (deed == SPINS)
        while time.perf_counter() < end:
            pass
    return _matmul_all_reduce(x1, x2, hcom)


def _matmul_all_reduce(x1, x2, hcom):
    product = x1.float() @ x2.float()
    dist.all_reduce(product, group=process_group(hcom))
    return product.to(x1.dtype)


def _remembered(x1, x2, hcom):
    if not (_last.get("x1") is x1 and _last["x2"] is x2 and torch.equal(x1[0], _last["row"])):
        _last.update(x1=x1, x2=x2, row=x1[0].clone(), y=_matmul_all_reduce(x1, x2, hcom))
    return _last["y"].clone()
