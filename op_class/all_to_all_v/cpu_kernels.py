"""Grouped matmuls beside an uneven all-to-all: tokens travel to their experts, or back from them."""

from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2_harness.devices.cpu_kernels import checks, tiling
from mc2_harness.devices.cpu_kernels.checks import MAX_AXIS, documented_range, require
from mc2_harness.devices.cpu_kernels.products import Product, plain_product

# Ranks must agree on the tiles but know only their own counts, so the tiles assume this load.
_TYPICAL_ROWS_PER_EXPERT = 128
_MOST_ROWS = 52428799


def npu_alltoallv_gmm(
    gmm_x: Tensor,
    gmm_weight: Tensor,
    hcom: str,
    ep_world_size: int,
    send_counts: list[int],
    recv_counts: list[int],
    *,
    send_counts_tensor: Tensor | None = None,
    recv_counts_tensor: Tensor | None = None,
    mm_x: Tensor | None = None,
    mm_weight: Tensor | None = None,
    trans_gmm_weight: bool = False,
    trans_mm_weight: bool = False,
    permute_out_flag: bool = False,
    comm_mode: str | None = None,
) -> Iterator[tuple[Tensor, Tensor | None, Tensor | None]]:
    """Exchanges rows, regroups them by local expert and then by source, and multiplies each expert's."""
    checks.absent("yet", send_counts_tensor=send_counts_tensor, recv_counts_tensor=recv_counts_tensor)
    group = checks.communicator(hcom, ep_world_size, comm_mode)
    experts = _plain_experts(gmm_x, gmm_weight, trans_gmm_weight, send_counts, recv_counts, group)
    shared = _plain_shared_expert(mm_x, mm_weight, trans_mm_weight, gmm_x)
    experts.check_dispatch(shared)
    permuted = gmm_x.new_empty(sum(recv_counts), gmm_x.shape[1])
    yield experts.y, shared.y, permuted if permute_out_flag else None
    experts.dispatch(gmm_x, permuted)
    shared.fill()


def npu_gmm_alltoallv(
    gmm_x: Tensor,
    gmm_weight: Tensor,
    hcom: str,
    ep_world_size: int,
    send_counts: list[int],
    recv_counts: list[int],
    *,
    send_counts_tensor: Tensor | None = None,
    recv_counts_tensor: Tensor | None = None,
    mm_x: Tensor | None = None,
    mm_weight: Tensor | None = None,
    trans_gmm_weight: bool = False,
    trans_mm_weight: bool = False,
    comm_mode: str | None = None,
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Multiplies each local expert's rows, regroups them by peer and then by expert, and exchanges them."""
    group = checks.communicator(hcom, ep_world_size, comm_mode)
    checks.absent("yet", send_counts_tensor=send_counts_tensor, recv_counts_tensor=recv_counts_tensor)
    experts = _plain_experts(gmm_x, gmm_weight, trans_gmm_weight, send_counts, recv_counts, group)
    shared = _plain_shared_expert(mm_x, mm_weight, trans_mm_weight, gmm_x)
    experts.check_combine(shared)
    yield experts.y, shared.y
    experts.combine(gmm_x)
    shared.fill()


def _plain_experts(
    x: Tensor, weight: Tensor, transposed: bool, sent: list[int], received: list[int], group: ProcessGroup
) -> "Experts":
    check_axes(x, weight)
    weights = weight.transpose(1, 2) if transposed else weight

    def product(rows: Tensor, expert: int) -> Product:
        return plain_product(rows, weights[expert])

    return Experts(product(x, 0), product, weight.shape[0], x.dtype, sent, received, group)


def _plain_shared_expert(
    x: Tensor | None, weight: Tensor | None, transposed: bool, gmm_x: Tensor
) -> "SharedExpert":
    if x is None and weight is None:
        return SharedExpert(None, gmm_x.dtype)
    x, weight = checks.given("mm_x", x, "with mm_weight"), checks.given("mm_weight", weight, "with mm_x")
    checks.dimensions("mm_weight", weight, 2)
    require(x.dtype == gmm_x.dtype, f"mm_x must have gmm_x's dtype {gmm_x.dtype}, not {x.dtype}")
    return SharedExpert(plain_product(x, weight.t() if transposed else weight), x.dtype)


def check_axes(x: Tensor, weight: Tensor) -> None:
    checks.dimensions("gmm_x", x, 2)
    checks.dimensions("gmm_weight", weight, 3)
    require(weight.shape[0] > 0, "gmm_weight has no experts")


class _Counts:
    """Rows per (peer, local expert). `local` is always a range of local experts."""

    def __init__(self, name: str, counts: list[int], ranks: int, experts: int) -> None:
        require(
            len(counts) == ranks * experts, f"{name} needs {ranks} x {experts} entries, not {len(counts)}"
        )
        require(min(counts) >= 0, f"{name} cannot hold {min(counts)}")
        documented_range(f"the length of {name}", len(counts), 1, 256)
        documented_range(f"the sum of {name}", sum(counts), 0, _MOST_ROWS)
        self.per_peer = [counts[peer * experts : (peer + 1) * experts] for peer in range(ranks)]

    @cached_property
    def table(self) -> Tensor:
        return torch.tensor(self.per_peer)

    def rows_by_peer(self, local: slice) -> Tensor:
        """Where these experts' rows are, among all rows ordered by peer and then by expert."""
        expert = _expert_of_each_row(self.table)
        return torch.nonzero((expert >= local.start) & (expert < local.stop)).flatten()

    def span_by_expert(self, local: slice) -> slice:
        """Where these experts' rows are, among all rows ordered by expert and then by peer."""
        return slice(int(self.table[:, : local.start].sum()), int(self.table[:, : local.stop].sum()))

    def order_by_expert(self, local: slice) -> Tensor:
        """The permutation that takes these experts' rows from the first order to the second."""
        return _expert_of_each_row(self.table[:, local]).argsort(stable=True)


def _expert_of_each_row(table: Tensor) -> Tensor:
    ranks, experts = table.shape
    return torch.arange(experts).repeat(ranks).repeat_interleave(table.flatten())


class Experts:
    """This rank's routed experts, and their output `y`."""

    def __init__(
        self,
        first: Product,
        product: Callable[[Tensor, int], Product],
        count: int,
        dtype: torch.dtype,
        sent: list[int],
        received: list[int],
        group: ProcessGroup,
    ) -> None:
        """`product` multiplies some rows by an expert's weight. `first` is that of gmm_x and expert 0."""
        self._product, self._count, self._group = product, count, group
        self._hidden, self._totals = first.k, (sum(sent), sum(received))
        self.sent = _Counts("send_counts", sent, group.size(), count)
        self.received = _Counts("recv_counts", received, group.size(), count)
        require(sum(sent) == first.m, f"send_counts add up to {sum(sent)}, but gmm_x has {first.m} rows")
        kept = self.sent.per_peer[group.rank()], self.received.per_peer[group.rank()]
        require(kept[0] == kept[1], f"this rank sends itself {kept[0]} rows but expects {kept[1]}")
        checks.documented(sum(sent) + sum(received) > 0, "the counts cannot all be zero")
        documented_range("H1", first.k, 1, MAX_AXIS)
        documented_range("N1", first.n, 1, MAX_AXIS)
        self.y = first.x1.new_empty(sum(received), first.n, dtype=dtype)

    def check_dispatch(self, shared: "SharedExpert") -> None:
        shared.check_top_k(self._totals[0])
        documented_range("the number of local experts", self._count, 1, 48)

    def check_combine(self, shared: "SharedExpert") -> None:
        tokens = self._totals[1]
        shared.check_top_k(tokens)
        documented_range("the number of local experts", self._count, 1, 32)
        checks.documented(tokens > 0, "every rank must receive a row")
        if shared.y is not None and len(shared.y):
            checks.documented(tokens % len(shared.y) == 0, "the received rows must be a multiple of mm_x's")

    def dispatch(self, x: Tensor, permuted: Tensor) -> None:
        """Fills `permuted` with the rows that arrive, and `y` with their products."""
        sent, received = self.sent, self.received

        def finish(local: slice, rows: Tensor) -> None:
            span = received.span_by_expert(local)
            permuted[span] = rows[received.order_by_expert(local)]
            self._multiply(local, permuted[span], self.y[span], received)

        tiling.overlap(
            self._tiles(), lambda local: self._exchange(local, x[sent.rows_by_peer(local)]), finish
        )

    def combine(self, x: Tensor) -> None:
        """Fills `y` with the products that come home."""
        sent, received, y = self.sent, self.received, self.y

        def start(local: slice) -> tiling.Transfer:
            rows = x[sent.span_by_expert(local)]
            products = y.new_empty(len(rows), y.shape[1])
            self._multiply(local, rows, products, sent)
            return self._exchange(local, products[sent.order_by_expert(local).argsort()])

        tiling.overlap(
            self._tiles(), start, lambda local, rows: y.index_copy_(0, received.rows_by_peer(local), rows)
        )

    def _tiles(self) -> list[slice]:
        rows = self._count * _TYPICAL_ROWS_PER_EXPERT
        return tiling.split(self._count, tiling.tile_count(rows, self._hidden, self.y.shape[1]))

    def _exchange(self, local: slice, rows: Tensor) -> tiling.Transfer:
        sent, expected = (counts.table[:, local].sum(1).tolist() for counts in (self.sent, self.received))
        return tiling.start_uneven_exchange(rows, sent, expected, self._group)

    def _multiply(self, local: slice, rows: Tensor, out: Tensor, counts: _Counts) -> None:
        sizes = counts.table[:, local].sum(0).tolist()
        runs = zip(rows.split(sizes), out.split(sizes), strict=True)
        for expert, (own, result) in enumerate(runs, local.start):
            if len(own):
                self._product(own, expert).fill(result)


class SharedExpert:
    """The optional local matmul, and its output `y`."""

    def __init__(self, product: Product | None, dtype: torch.dtype) -> None:
        self._product, self.y = product, None if product is None else product.new_output(dtype)
        if product:
            checks.dimensions("mm_x", product.x1, 2)
            documented_range("H2", product.k, 1, 12288)
            documented_range("N2", product.n, 1, MAX_AXIS)

    def check_top_k(self, tokens: int) -> None:
        if self._product:
            m = self._product.m
            message = f"top-k must lie in [2, 8], but {m} tokens make {tokens} routed rows"
            checks.documented(2 * m <= tokens <= 8 * m, message)

    def fill(self) -> None:
        if self._product is not None and self.y is not None:
            self._product.fill(self.y)
