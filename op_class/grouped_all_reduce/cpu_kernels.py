"""The cpu kernel of GroupedMatMulAllReduce."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mc2_harness.devices.cpu_kernels import checks, tiling
from mc2_harness.devices.cpu_kernels.checks import MAX_AXIS, documented_range, one_of
from mc2_harness.devices.cpu_kernels.grouped import (
    cut_rows,
    new_outputs,
    operands_by_group,
    output_parts,
    single_x,
)
from mc2_harness.devices.cpu_kernels.products import Product, expert_product

_Piece = tuple[Product, Tensor, slice]
"""Some rows of one group's product, and the matrix that they go into."""


def npu_grouped_mat_mul_all_reduce(
    x: list[Tensor],
    weight: list[Tensor],
    hcomm: str,
    *,
    bias: list[Tensor] | None = None,
    group_list: list[int] | None = None,
    split_item: int = 0,
    reduce_op: str = "sum",
    comm_turn: int = 0,
) -> Iterator[list[Tensor]]:
    """Sums x[i] @ weight[i] + bias[i] over the ranks.

    With split_item 1 or 3 a single x is cut at group_list. With 2 or 3 the results are stacked by rows.
    """
    group = checks.communicator(hcomm)
    one_of("reduce_op", reduce_op, "sum")
    one_of("comm_turn", comm_turn, 0)
    one_of("split_item", split_item, 0, 1, 2, 3)
    documented_range("the number of groups", len(weight), 1, 64)
    if split_item in (1, 3):
        x = cut_rows(single_x(x), group_list or [])
    else:
        checks.absent(f"with split_item={split_item}", group_list=group_list or None)
    products = [expert_product(*operands) for operands in operands_by_group(x, weight, bias)]
    for product in products:
        documented_range("k", product.k, 0, MAX_AXIS)
        documented_range("n", product.n, 0, MAX_AXIS)
    outputs = new_outputs(products, stacked=split_item >= 2)
    yield outputs

    pieces = [
        (product, target, rows)
        for product, target in zip(products, output_parts(products, outputs), strict=True)
        for rows in tiling.split(product.m, product.tile_count())
    ]

    def start(batch: list[_Piece]) -> tiling.Transfer:
        terms = [product.rows(rows).to(target.dtype).flatten() for product, target, rows in batch]
        return tiling.start_sum(torch.cat(terms), group)

    def finish(batch: list[_Piece], total: Tensor) -> None:
        places = [target[rows].view(-1) for _, target, rows in batch]
        for place, part in zip(places, total.split([len(place) for place in places]), strict=True):
            place.copy_(part)

    # Small groups share a collective.
    largest = (max(product.k for product in products), max(product.n for product in products))
    batches = tiling.split(len(pieces), tiling.tile_count(sum(product.m for product in products), *largest))
    tiling.overlap((pieces[batch] for batch in batches), start, finish)
