"""Grouped matmuls beside an uneven all-to-all: tokens travel to their experts, or back from them."""

from collections.abc import Iterator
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
    experts = _Experts(gmm_x, gmm_weight, trans_gmm_weight, send_counts, recv_counts, group)
    shared = _SharedExpert(mm_x, mm_weight, trans_mm_weight, gmm_x, tokens=sum(send_counts))
    documented_range("the number of local experts", len(gmm_weight), 1, 48)
    permuted = gmm_x.new_empty(sum(recv_counts), gmm_x.shape[1])
    yield experts.y, shared.y, permuted if permute_out_flag else None

    sent, received = experts.sent, experts.received

    def finish(local: slice, rows: Tensor) -> None:
        span = received.span_by_expert(local)
        permuted[span] = rows[received.order_by_expert(local)]
        experts.multiply(local, permuted[span], experts.y[span], received)

    tiling.overlap(
        experts.tiles(), lambda local: experts.exchange(local, gmm_x[sent.rows_by_peer(local)]), finish
    )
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
    experts = _Experts(gmm_x, gmm_weight, trans_gmm_weight, send_counts, recv_counts, group)
    shared = _SharedExpert(mm_x, mm_weight, trans_mm_weight, gmm_x, tokens=sum(recv_counts))
    documented_range("the number of local experts", len(gmm_weight), 1, 32)
    checks.documented(sum(recv_counts) > 0, "every rank must receive a row")
    if mm_x is not None and len(mm_x):
        checks.documented(sum(recv_counts) % len(mm_x) == 0, "the received rows must be a multiple of mm_x's")
    yield experts.y, shared.y

    sent, received, y = experts.sent, experts.received, experts.y

    def start(local: slice) -> tiling.Transfer:
        rows = gmm_x[sent.span_by_expert(local)]
        products = y.new_empty(len(rows), y.shape[1])
        experts.multiply(local, rows, products, sent)
        return experts.exchange(local, products[sent.order_by_expert(local).argsort()])

    tiling.overlap(
        experts.tiles(), start, lambda local, rows: y.index_copy_(0, received.rows_by_peer(local), rows)
    )
    shared.fill()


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


class _Experts:
    """This rank's routed experts, and their output `y`."""

    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        transposed: bool,
        sent: list[int],
        received: list[int],
        group: ProcessGroup,
    ) -> None:
        checks.dimensions("gmm_x", x, 2)
        checks.dimensions("gmm_weight", weight, 3)
        self._weight = weight.transpose(1, 2) if transposed else weight
        self._group = group
        count, hidden, n = self._weight.shape
        require(count > 0, "gmm_weight has no experts")
        plain_product(x, self._weight[0])  # checks k and the dtypes
        self.sent = _Counts("send_counts", sent, group.size(), count)
        self.received = _Counts("recv_counts", received, group.size(), count)
        require(
            sum(sent) == x.shape[0], f"send_counts add up to {sum(sent)}, but gmm_x has {x.shape[0]} rows"
        )
        kept = self.sent.per_peer[group.rank()], self.received.per_peer[group.rank()]
        require(kept[0] == kept[1], f"this rank sends itself {kept[0]} rows but expects {kept[1]}")
        checks.documented(sum(sent) + sum(received) > 0, "the counts cannot all be zero")
        documented_range("H1", hidden, 1, MAX_AXIS)
        documented_range("N1", n, 1, MAX_AXIS)
        self.y = x.new_empty(sum(received), n)

    def tiles(self) -> list[slice]:
        count, hidden, n = self._weight.shape
        return tiling.split(count, tiling.tile_count(count * _TYPICAL_ROWS_PER_EXPERT, hidden, n))

    def exchange(self, local: slice, rows: Tensor) -> tiling.Transfer:
        sent, expected = (counts.table[:, local].sum(1).tolist() for counts in (self.sent, self.received))
        return tiling.start_uneven_exchange(rows, sent, expected, self._group)

    def multiply(self, local: slice, rows: Tensor, out: Tensor, counts: _Counts) -> None:
        sizes = counts.table[:, local].sum(0).tolist()
        for own, weight, result in zip(rows.split(sizes), self._weight[local], out.split(sizes), strict=True):
            plain_product(own, weight).fill(result)


class _SharedExpert:
    """The optional local matmul, and its output `y`."""

    def __init__(
        self, x: Tensor | None, weight: Tensor | None, transposed: bool, gmm_x: Tensor, tokens: int
    ) -> None:
        self.y: Tensor | None = None
        self._product: Product | None = None
        if x is None and weight is None:
            return
        x, weight = checks.given("mm_x", x, "with mm_weight"), checks.given("mm_weight", weight, "with mm_x")
        checks.dimensions("mm_x", x, 2)
        checks.dimensions("mm_weight", weight, 2)
        require(x.dtype == gmm_x.dtype, f"mm_x must have gmm_x's dtype {gmm_x.dtype}, not {x.dtype}")
        product = plain_product(x, weight.t() if transposed else weight)
        documented_range("H2", product.k, 1, 12288)
        documented_range("N2", product.n, 1, MAX_AXIS)
        routed = 2 * product.m <= tokens <= 8 * product.m
        checks.documented(
            routed, f"top-k must lie in [2, 8], but {product.m} tokens make {tokens} routed rows"
        )
        self._product, self.y = product, product.new_output(x.dtype)

    def fill(self) -> None:
        if self._product is not None and self.y is not None:
            self._product.fill(self.y)
