"""Matmuls beside an even all-to-all."""

from collections.abc import Iterator

from torch import Tensor
from torch.distributed import ProcessGroup

from mc2_harness.devices.cpu_kernels import checks, tiling
from mc2_harness.devices.cpu_kernels.checks import documented, one_of
from mc2_harness.devices.cpu_kernels.products import Product, plain_product


def npu_matmul_all_to_all(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    bias: Tensor | None = None,
    all2all_axes: list[int] | None = None,
    comm_mode: str | None = None,
) -> Iterator[Tensor]:
    """Rank r stacks column block r of every rank's x1 @ x2 + bias."""
    group = checks.communicator(hcom, world_size, comm_mode)
    one_of("all2all_axes", all2all_axes or None, None, [-1, -2])
    checks.dimensions("x1", x1, 2)
    product = plain_product(x1, x2, bias, fp32_bias=True)
    documented(product.k * product.n > 0, "x2 cannot be empty")
    width = checks.divides("n", product.n, world_size)
    y = x1.new_empty(world_size * product.m, width)
    yield y
    scatter_columns(product, y, group)


def scatter_columns(product: Product, y: Tensor, group: ProcessGroup) -> None:
    """Fills y with this rank's column block of every rank's product."""
    world_size, width = group.size(), y.shape[1]

    def start(rows: slice) -> tiling.Transfer:
        blocks = product.rows(rows).to(y.dtype).unflatten(1, (world_size, width))
        return tiling.start_exchange(blocks.transpose(0, 1), group)

    by_source = y.view(world_size, product.m, width)
    tiles = tiling.split(product.m, product.tile_count())
    tiling.overlap(tiles, start, lambda rows, received: by_source[:, rows].copy_(received))


def npu_all_to_all_matmul(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    bias: Tensor | None = None,
    all2all_axes: list[int] | None = None,
    all2all_out_flag: bool = True,
    comm_mode: str | None = None,
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Rank r joins row block r of every rank's x1 side by side, multiplies, and returns both."""
    group = checks.communicator(hcom, world_size, comm_mode)
    one_of("all2all_axes", all2all_axes or None, None, [-2, -1])
    checks.dimensions("x1", x1, 2)
    documented(x1.is_contiguous(), "x1 must be contiguous")
    m, width = checks.divides("m", x1.shape[0], world_size), x1.shape[1]
    joined = x1.new_empty(m, world_size * width)
    product = plain_product(joined, x2, bias, fp32_bias=True)
    documented(product.k * product.n > 0, "x2 cannot be empty")
    y = product.new_output(x1.dtype)
    yield y, joined if all2all_out_flag else None

    def finish(rows: slice, received: Tensor) -> None:
        joined[rows] = received.transpose(0, 1).flatten(1)
        y[rows] = product.rows(rows)

    blocks = x1.unflatten(0, (world_size, m))
    tiles = tiling.split(m, product.tile_count())
    tiling.overlap(tiles, lambda rows: tiling.start_exchange(blocks[:, rows], group), finish)
