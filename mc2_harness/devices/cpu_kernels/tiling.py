"""Cuts a kernel into tiles, and overlaps the collective of one tile with the matmul of its neighbour."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2_harness.devices import collectives

# A gloo collective takes milliseconds however small it is, so a tile has to be worth that.
MULTIPLY_ADDS_PER_TILE = 1 << 29
MOST_TILES_FOR_OVERLAP = 8
ELEMENTS_PER_TILE = 1 << 22

Tile = TypeVar("Tile")
Rows = slice | Tensor
Term = Callable[[Rows], Tensor]
"""Computes some rows of this rank's contribution to a sum."""


def ceil_div(size: int, block: int) -> int:
    return (size + block - 1) // block


def split(size: int, parts: int) -> list[slice]:
    """At most `parts` slices that cover range(size), none of them empty."""
    step = max(1, ceil_div(size, max(1, parts)))
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def tile_count(m: int, k: int, n: int) -> int:
    """How many tiles an (m, k) by (k, n) product is worth, or needs in order to bound its temporaries."""
    for_overlap = min(m * k * n // MULTIPLY_ADDS_PER_TILE, MOST_TILES_FOR_OVERLAP)
    return max(1, for_overlap, ceil_div(m * max(k, n), ELEMENTS_PER_TILE))


def movable(tensor: Tensor) -> Tensor:
    """gloo refuses fp8, and old torch cannot index it, so it travels as bytes."""
    return tensor.view(torch.uint8) if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


@dataclass(frozen=True)
class Transfer:
    """A collective under way."""

    work: Any
    received: Tensor

    def wait(self) -> Tensor:
        self.work.wait()
        return self.received


def start_sum(term: Tensor, group: ProcessGroup) -> Transfer:
    """Sums a temporary over the ranks, in its own dtype."""
    term = term.contiguous()
    return Transfer(collectives.all_reduce(term, group, async_op=True), term)


def start_exchange(blocks: Tensor, group: ProcessGroup) -> Transfer:
    """Sends blocks[p] to rank p, and receives a block from each rank."""
    ones = [1] * group.size()
    return start_uneven_exchange(blocks, ones, ones, group)


def start_gather(block: Tensor, group: ProcessGroup) -> Transfer:
    """Stacks every rank's block. Direct sends take one step where gloo's ring takes one per rank."""
    return start_exchange(block.expand(group.size(), *block.shape), group)


def start_uneven_exchange(
    rows: Tensor, sent: list[int], expected: list[int], group: ProcessGroup
) -> Transfer:
    received = rows.new_empty(sum(expected), *rows.shape[1:])
    work = collectives.all_to_all(received, rows.contiguous(), group, expected, sent, async_op=True)
    return Transfer(work, received)


def overlap(
    tiles: Iterable[Tile], start: Callable[[Tile], Transfer], finish: Callable[[Tile, Tensor], object]
) -> None:
    """Starts each tile before it finishes the one before, so two at most are in flight."""
    in_flight: list[tuple[Tile, Transfer]] = []

    def finish_oldest() -> None:
        tile, transfer = in_flight.pop(0)
        finish(tile, transfer.wait())

    for tile in tiles:
        in_flight.append((tile, start(tile)))
        if len(in_flight) == 2:
            finish_oldest()
    if in_flight:
        finish_oldest()


def all_reduce_rows(term: Term, y: Tensor, tiles: int, group: ProcessGroup) -> None:
    """Fills the matrix y with the sum of the ranks' terms."""
    overlap(split(len(y), tiles), lambda rows: start_sum(term(rows), group), y.__setitem__)


def reduce_scatter_rows(term: Term, y: Tensor, tiles: int, group: ProcessGroup) -> None:
    """Fills the matrix y with this rank's row block of the sum. Each tile has rows of every block."""
    blocks = torch.arange(group.size() * len(y)).view(group.size(), len(y))

    def start(rows: slice) -> Transfer:
        return start_exchange(term(blocks[:, rows].flatten()).unflatten(0, (group.size(), -1)), group)

    overlap(split(len(y), tiles), start, lambda rows, terms: y[rows].copy_(terms.float().sum(0)))
