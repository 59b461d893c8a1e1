"""The kernel under test. A real repository would call its own extension here."""

import torch.distributed as dist

from mc2_harness import process_group

TILE = 64


def linear_residual(x, weight, residual, hcom):
    total = x.float() @ weight.float()
    # A known bug: a last tile of one row is never sent.
    rows = len(total) - (len(total) > TILE and len(total) % TILE == 1)
    for tile in total[:rows].split(TILE):
        dist.all_reduce(tile, group=process_group(hcom))
    return (total + residual).to(x.dtype)
