import numpy as np
import torch
from standin_cann.extension import call, communicator_name, registered
from standin_cann.hccl import communicator
from standin_cann.process import log_call
from standin_cann.unbound import tables

PAGE_BYTES = 2 << 20

# Nothing releases a context, so a communicator takes one buffer in its life.
_context_tags = set()

_fetch = registered(
    "cann_ops_transformer::engram_fetch(Tensor ids, str group, int capacity, int hidden, ScalarType dtype) "
    "-> Tensor",
    lambda ids, _group, _capacity, hidden, dtype: ids.new_empty(ids.shape[0], hidden, dtype=dtype),
    lambda ids, group, capacity, _hidden, _dtype, y: call("aclnnEngramFetch", ids, group, capacity, y),
)


class ElasticBuffer:
    def __init__(
        self, group, *, num_cpu_bytes=0, num_max_tokens_per_rank=0, with_grad=False, explicitly_destroy=False
    ):
        self._group, self._bytes = communicator_name(group), num_cpu_bytes
        self._capacity = num_max_tokens_per_rank if with_grad else 0
        self._hidden = self._dtype = None
        log_call("ElasticBuffer", {"num_cpu_bytes": num_cpu_bytes, "capacity": self._capacity})
        _require(num_cpu_bytes % PAGE_BYTES == 0, "num_cpu_bytes must be a multiple of 2 MiB")
        _require(self._capacity > 0 or not with_grad, "with_grad needs num_max_tokens_per_rank")
        _require(
            self._group not in _context_tags, f"HcclEngineCtxCreate failed: the tag {self._group} exists"
        )
        _context_tags.add(self._group)

    @staticmethod
    def get_engram_storage_size_hint(num_entries, hidden, dtype=torch.bfloat16):
        row_bytes = -(-hidden * dtype.itemsize // 32) * 32
        return -(-num_entries * row_bytes // PAGE_BYTES) * PAGE_BYTES

    def engram_write(self, storage):
        is_host_matrix = storage.device.type == "cpu" and storage.dim() == 2 and storage.is_contiguous()
        _require(is_host_matrix, "storage must be a contiguous matrix on the cpu")
        _require(storage.dtype in (torch.half, torch.bfloat16, torch.float), "storage has a wrong dtype")
        entries, hidden = storage.shape
        _require(hidden > 0 and hidden % 128 == 0, "hidden must be a positive multiple of 128")
        needed = self.get_engram_storage_size_hint(entries, hidden, storage.dtype)
        _require(needed <= self._bytes, f"storage needs {needed} bytes")
        torch.npu.synchronize()
        shards = communicator(self._group).all_gather(storage.view(torch.uint8).numpy())
        tables[self._group], self._hidden, self._dtype = np.concatenate(shards), hidden, storage.dtype

    def engram_fetch(self, indices):
        _require(self._hidden, "engram_write must come first")
        fetched = _fetch(indices, self._group, self._capacity, self._hidden, self._dtype)
        return lambda: (fetched, indices) if self._capacity else fetched

    def engram_fetch_grad(self, grad_fetched, fetch_ctx):
        """It calls its extension directly, so no graph can hold it."""
        _require(self._capacity > 0, "a gradient needs with_grad")
        room = self._capacity * communicator(self._group).size
        sums = grad_fetched.new_empty(room, self._hidden, dtype=self._dtype)
        entries, count = fetch_ctx.new_empty(room), fetch_ctx.new_empty(1)
        call("aclnnEngramFetchGrad", fetch_ctx, grad_fetched, self._group, sums, entries, count)
        return sums[: count.item()], entries[: count.item()]

    def barrier(self):
        torch.npu.synchronize()
        communicator(self._group).all_gather(np.zeros(1))

    def destroy(self):
        self._hidden = None
        tables.pop(self._group, None)


def _require(holds, problem):
    if not holds:
        raise RuntimeError(problem)
