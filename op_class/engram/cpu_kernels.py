"""Engram: an embedding table sharded over the ranks by blocks of rows, and its sparse gradient."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2_harness.devices.cpu_kernels import checks, tiling
from mc2_harness.devices.cpu_kernels.checks import WIDE_FLOATS, Refusal
from mc2_harness.devices.cpu_kernels.registration import register
from mc2_harness.devices.groups import register_group
from mc2_harness.tensors.formats import INT32

_PAGE_BYTES = 2 << 20
_ROW_ALIGNMENT = 32


class FetchContext(NamedTuple):
    """The route of one fetch, which its gradient takes again. Callers treat it as opaque."""

    perm: Tensor
    send_counts: Tensor
    recv_counts: Tensor
    recv_local_entry: Tensor


class ElasticBuffer:
    """cann_ops_transformer's class of this name. Global id g is row g % E of rank g // E."""

    def __init__(
        self,
        group: ProcessGroup,
        *,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        with_grad: bool = False,
        explicitly_destroy: bool = False,
    ) -> None:
        _require(
            num_cpu_bytes % _PAGE_BYTES == 0, f"num_cpu_bytes ({num_cpu_bytes}) is not a multiple of 2 MiB"
        )
        _require(num_max_tokens_per_rank > 0 or not with_grad, "training needs num_max_tokens_per_rank")
        self._group, self._hcom, self._bytes = group, f"engram-{id(group)}", num_cpu_bytes
        self._capacity = num_max_tokens_per_rank if with_grad else 0
        self._table: Tensor | None = None
        register_group(self._hcom, group)

    @staticmethod
    def get_engram_storage_size_hint(
        num_entries: int, hidden: int, dtype: torch.dtype = torch.bfloat16
    ) -> int:
        row_bytes = tiling.ceil_div(hidden * dtype.itemsize, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        return tiling.ceil_div(num_entries * row_bytes, _PAGE_BYTES) * _PAGE_BYTES

    def engram_write(self, storage: Tensor) -> None:
        """Needs no barrier here, because only its owner ever reads a shard."""
        _require(storage.dim() == 2 and storage.is_contiguous(), "storage must be a contiguous matrix")
        needed = self.get_engram_storage_size_hint(storage.shape[0], storage.shape[1], storage.dtype)
        _require(needed <= self._bytes, f"storage needs {needed} bytes, but num_cpu_bytes is {self._bytes}")
        self._table = storage.clone()

    def engram_fetch(self, indices: Tensor) -> Callable[[], Tensor | tuple[Tensor, FetchContext]]:
        fetched, *route = torch.ops.mc2_cpu.engram_fetch(self._written(), indices, self._hcom, self._capacity)
        return lambda: (fetched, FetchContext(*route)) if self._capacity else fetched

    def engram_fetch_grad(self, grad_fetched: Tensor, fetch_ctx: FetchContext) -> tuple[Tensor, Tensor]:
        """The summed gradient of each own row that anyone fetched, and those rows' ascending numbers."""
        _require(self._capacity > 0, "a gradient needs with_grad=True")
        operator = torch.ops.mc2_cpu.engram_fetch_grad
        sums, entries, count = operator(self._written(), grad_fetched, list(fetch_ctx), self._hcom)
        used = torch.arange(entries.shape[0]) < count
        return sums[used], entries[used]

    def barrier(self) -> None:
        dist.barrier(self._group)

    def destroy(self) -> None:
        self._table = None

    def _written(self) -> Tensor:
        if self._table is None:
            raise _refusal("engram_write must come before a fetch")
        return self._table


def engram_fetch(
    table: Tensor, indices: Tensor, hcom: str, capacity: int
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
    """The rows (zero for an id outside the table) and a FetchContext's fields. Inference has capacity 0."""
    group = checks.communicator(hcom)
    ranks, (entries, hidden) = group.size(), table.shape
    checks.typed("storage", table, WIDE_FLOATS)
    checks.typed("indices", indices, (INT32,))
    checks.dimensions("indices", indices, 1)
    tokens = indices.shape[0]
    checks.require(
        not capacity or tokens <= capacity, f"{tokens} ids exceed num_max_tokens_per_rank={capacity}"
    )
    checks.require(ranks * entries <= INT32.largest, f"int32 cannot number {ranks} x {entries} rows")
    checks.documented(hidden > 0 and hidden % 128 == 0, f"H must be a positive multiple of 128, not {hidden}")
    fetched = table.new_zeros(tokens, hidden)
    route = FetchContext(*(indices.new_zeros(size) for size in (tokens, ranks, ranks, capacity * ranks)))
    yield (fetched, *route)

    # Ids that nobody owns sort last, and stay at home.
    owners = (indices // max(1, entries)).masked_fill_((indices < 0) | (indices >= ranks * entries), ranks)
    route.perm.copy_(owners.argsort(stable=True))
    route.send_counts.copy_(owners.bincount(minlength=ranks)[:ranks])
    route.recv_counts.copy_(tiling.start_exchange(route.send_counts, group).wait())
    asked = _send_to_owners(indices, route, group) - group.rank() * entries
    if capacity:
        route.recv_local_entry[: len(asked)] = asked
    counts = route.recv_counts.tolist(), route.send_counts.tolist()
    rows = tiling.start_uneven_exchange(table[asked], *counts, group).wait()
    fetched[route.perm[: len(rows)]] = rows


def engram_fetch_grad(
    table: Tensor, grad: Tensor, context: list[Tensor], hcom: str
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Room for as many sums and row numbers as there can be, and how many there are."""
    group, route = checks.communicator(hcom), FetchContext(*context)
    checks.shaped("grad_fetched", grad, (route.perm.shape[0], table.shape[1]))
    checks.require(grad.dtype == table.dtype, f"grad_fetched must be {table.dtype}, not {grad.dtype}")
    entries = torch.empty_like(route.recv_local_entry)
    sums, count = grad.new_empty(entries.shape[0], grad.shape[1]), entries.new_empty(1)
    yield sums, entries, count

    rows = _send_to_owners(grad, route, group)
    distinct, places = route.recv_local_entry[: len(rows)].unique(return_inverse=True)
    count[0] = len(distinct)
    entries[: len(distinct)] = distinct
    sums[: len(distinct)] = torch.zeros(len(distinct), grad.shape[1]).index_add_(0, places, rows.float())


def _send_to_owners(per_token: Tensor, route: FetchContext, group: ProcessGroup) -> Tensor:
    sent, expected = route.send_counts.tolist(), route.recv_counts.tolist()
    return tiling.start_uneven_exchange(per_token[route.perm[: sum(sent)]], sent, expected, group).wait()


def _refusal(problem: str) -> RuntimeError:
    return RuntimeError(Refusal(problem).worded_for("ElasticBuffer"))


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise _refusal(problem)


# ElasticBuffer calls them as torch operators, so that graph scenes can compile its methods.
register(engram_fetch)
register(engram_fetch_grad)
