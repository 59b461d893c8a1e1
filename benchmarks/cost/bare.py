"""The floor: `python -m benchmarks.cost.bare CASES.json RANKS`.

It imports torch once, forks the ranks, and makes the calls that the default verdict makes on a passing
case: the cascade once and the fused kernel three times. It draws no data per case and checks nothing.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.cost import device

_BLOCK = 1 << 16


def ready_made(dtype: str, count: int) -> Tensor:
    """A block of random values, repeated: no temporary of the full size raises the peak of memory."""
    block = torch.empty(_BLOCK).uniform_(-1, 1).to(device.DTYPES[dtype])
    return block.repeat(count // _BLOCK + 1)


def run_rank(rank: int, ranks: int, path: Path, kernel: Callable[..., Tensor]) -> None:
    cases = json.loads(path.read_text())
    device.connect(path.with_suffix(".store"), rank, ranks)
    longest = max(m * k + k * n + n for m, k, n, *_ in cases)
    values = {dtype: ready_made(dtype, longest) for dtype in {case[3] for case in cases}}
    for m, k, n, dtype, has_bias, transposed in cases:
        x1, x2, bias = values[dtype][: m * k + k * n + n].split([m * k, k * n, n])
        x1, x2 = x1.view(m, k), x2.view(n, k).t() if transposed else x2.view(k, n)
        bias = bias if has_bias else None
        # No output is kept, so the peak is one call's inputs and outputs and the kernels' own use.
        device.cascade(x1, x2, bias, x1.dtype)
        for _ in range(3):
            kernel(x1, x2, device.HCOM, bias=bias)
    torch.distributed.barrier()


if __name__ == "__main__":
    path, ranks = Path(sys.argv[1]), int(sys.argv[2])
    arguments = ranks, path, device.load_kernel()
    torch.multiprocessing.start_processes(run_rank, arguments, nprocs=ranks, start_method="fork")
    os._exit(0)  # Taking torch down in good order is no part of a floor.
