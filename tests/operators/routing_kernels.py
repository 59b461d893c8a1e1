"""A --kernels file with the faults that only routing can have."""

import torch
import torch.distributed as dist

from mc2_harness import process_group
from tests.shipped_kernels import kernels

_CORRECT = kernels()


def npu_alltoallv_gmm(gmm_x, gmm_weight, hcom, ep_world_size, send_counts, recv_counts):
    """Takes its place in the EP group from its global rank. Needs even routing and one expert a rank."""
    everyone = [torch.empty_like(gmm_x) for _ in range(ep_world_size)]
    dist.all_gather(everyone, gmm_x, process_group(hcom))
    rows = torch.cat([x.chunk(ep_world_size)[dist.get_rank() % ep_world_size] for x in everyone])
    return (rows.float() @ gmm_weight[0].float()).to(gmm_x.dtype), None, None


def npu_gmm_alltoallv(gmm_x, gmm_weight, hcom, ep_world_size, send_counts, recv_counts):
    """Forgets to step over the weights of experts that have no rows."""
    is_empty = torch.tensor(send_counts).view(ep_world_size, -1).sum(0) == 0
    weight = gmm_weight[((~is_empty).cumsum(0) - 1).clamp(min=0)]
    return _CORRECT["npu_gmm_alltoallv"](gmm_x, weight, hcom, ep_world_size, send_counts, recv_counts)


class ElasticBuffer(_CORRECT["ElasticBuffer"]):
    """Drops the gradients of a rank's repeated ids, and in fp16 keeps its first table."""

    def engram_write(self, storage):
        if self._table is None or storage.dtype != torch.float16:
            super().engram_write(storage)

    def engram_fetch(self, indices):
        self._is_repeat = (indices[:, None] == indices).tril(-1).any(1, keepdim=True)
        return super().engram_fetch(indices)

    def engram_fetch_grad(self, grad_fetched, fetch_ctx):
        return super().engram_fetch_grad(grad_fetched.masked_fill(self._is_repeat, 0), fetch_ctx)
