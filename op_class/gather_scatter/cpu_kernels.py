"""The cpu kernels of AllGatherMatmul and MatmulReduceScatter, plain and quantised."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2_harness.devices.cpu_kernels import checks, tiling
from mc2_harness.devices.cpu_kernels.checks import HALF, MAX_AXIS, WIDE_FLOATS, absent, documented, one_of
from mc2_harness.devices.cpu_kernels.products import Product, plain_product
from mc2_harness.devices.cpu_kernels.quantised import GivenTensor, Operands, ScaledProduct
from mc2_harness.tensors.formats import BF16, FP32, INT8, INT64


def npu_all_gather_base_mm(
    input: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    output_dtype: torch.dtype | None = None,
    comm_mode: str | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Stacks the ranks' x1 and multiplies by this rank's x2. Also returns the stack."""
    group = checks.communicator(hcom, world_size, comm_mode)
    one_of("gather_index", gather_index, 0)
    product = _product((input, x2, x1_scale, x2_scale), bias, comm_turn)
    y, gathered = _gather_outputs(product, _base_dtype(input, x2_scale, output_dtype), group, gather_output)
    yield y, gathered
    _gather_and_multiply(product, y, gathered, group)


def npu_all_gather_quant_mm(
    input: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    quant_scale: Tensor | None = None,
    block_size: int = 0,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    group_sizes: list[int] | None = None,
    amax_output: bool = False,
    y_dtype: int | None = None,
    x1_dtype: int | None = None,
    x2_dtype: int | None = None,
    x1_scale_dtype: int | None = None,
    x2_scale_dtype: int | None = None,
    comm_mode: str | None = None,
) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    group = checks.communicator(hcom, world_size, comm_mode)
    one_of("gather_index", gather_index, 0)
    _check_reserved(quant_scale, block_size, amax_output)
    codes = (x1_dtype, x2_dtype, x1_scale_dtype, x2_scale_dtype)
    product = _product((input, x2, x1_scale, x2_scale), bias, comm_turn, codes, group_sizes)
    y, gathered = _gather_outputs(product, _quant_dtype(input, y_dtype), group, gather_output)
    yield y, gathered, None
    _gather_and_multiply(product, y, gathered, group)


def npu_mm_reduce_scatter_base(
    input: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    comm_turn: int = 0,
    output_dtype: torch.dtype | None = None,
    comm_mode: str | None = None,
) -> Iterator[Tensor]:
    """Sums x1 @ x2 + bias over the ranks; rank r keeps row block r."""
    group = checks.communicator(hcom, world_size, comm_mode)
    product = _product((input, x2, x1_scale, x2_scale), bias, comm_turn)
    y = _scatter_output(product, _base_dtype(input, x2_scale, output_dtype), group, reduce_op)
    yield y
    _multiply_and_scatter(product, y, group)


def npu_quant_mm_reduce_scatter(
    input: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    quant_scale: Tensor | None = None,
    block_size: int = 0,
    comm_turn: int = 0,
    group_sizes: list[int] | None = None,
    amax_output: bool = False,
    y_dtype: int | None = None,
    x1_dtype: int | None = None,
    x2_dtype: int | None = None,
    x1_scale_dtype: int | None = None,
    x2_scale_dtype: int | None = None,
    comm_mode: str | None = None,
) -> Iterator[tuple[Tensor, Tensor | None]]:
    _check_reserved(quant_scale, block_size, amax_output)
    group = checks.communicator(hcom, world_size, comm_mode)
    codes = (x1_dtype, x2_dtype, x1_scale_dtype, x2_scale_dtype)
    product = _product((input, x2, x1_scale, x2_scale), bias, comm_turn, codes, group_sizes)
    y = _scatter_output(product, _quant_dtype(input, y_dtype), group, reduce_op)
    yield y, None
    _multiply_and_scatter(product, y, group)


def npu_all_gather_quant_bmm(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    hcom: str,
    world_size: int,
    *,
    bias: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    gather_axis: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """(gathered x1 @ x2 + bias) * scale * gathered pertoken_scale. Also returns what it gathered."""
    group = checks.communicator(hcom, world_size)
    one_of("gather_axis", gather_axis, 0, 1)
    one_of("comm_turn", comm_turn, 0)
    checks.dimensions("x1", x1, 3)
    checks.typed("x1", x1, (INT8,))
    batches, tokens, k = x1.shape
    if pertoken_scale is not None:
        checks.shaped("pertoken_scale", pertoken_scale, (batches * tokens,), (batches, tokens))
    row_scale = GivenTensor("pertoken_scale", None if pertoken_scale is None else pertoken_scale.flatten())
    column_scale = GivenTensor("scale", scale)
    column_scale.typed(FP32, BF16, INT64)
    operands = Operands(GivenTensor("x1", x1), GivenTensor("x2", x2), row_scale, column_scale, bias)
    product = ScaledProduct(operands, float_bias_first=True, truncate_scale=False)
    dtype = checks.named_format("output_dtype", output_dtype or torch.float16, (*HALF, INT8)).stored
    leading = (batches, world_size * tokens) if gather_axis else (world_size * batches, tokens)
    y = x1.new_empty((*leading, product.n), dtype=dtype)
    gathered = x1.new_empty((*leading, k) if gather_output else 0)
    gathered_scale = x1.new_empty(0, dtype=torch.float32)
    if gather_output and pertoken_scale is not None:
        gathered_scale = pertoken_scale.new_empty(
            leading if pertoken_scale.dim() == 2 else world_size * product.m
        )
    yield y, gathered, gathered_scale
    _gather_and_multiply(product, y, gathered, group, batches if gather_axis else 1, gathered_scale)


def _product(
    tensors: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    bias: Tensor | None,
    comm_turn: int,
    codes: tuple[int | None, ...] = (None,) * 4,
    group_sizes: list[int] | None = None,
) -> Product:
    x1, x2, x1_scale, x2_scale = tensors
    one_of("comm_turn", comm_turn, 0)
    checks.dimensions("x1", x1, 2)
    if x1.element_size() > 1:
        absent("unless x1 is quantised", x1_scale=x1_scale, x2_scale=x2_scale)
        product = plain_product(x1, x2, bias)
    else:
        first, second, rows, columns = map(GivenTensor, ("x1", "x2", "x1_scale", "x2_scale"), tensors, codes)
        operands = Operands(first, second, rows, columns, bias, group_sizes)
        # Unlike the other scales, a rank's per-tensor scale also serves the rows that it gathers.
        per_tensor = x1_scale is not None and x1_scale.dim() == 1
        if per_tensor:
            for scale in (rows, columns):
                checks.shaped(f"a per-tensor {scale.name}", scale.needed(), (1,))
        elif operands.formats()[0].is_float:
            rows.needed()
        product = operands.product(float_bias_first=per_tensor, truncate_scale=per_tensor)
    checks.documented_range("k", product.k, 256, MAX_AXIS - 1)
    return product


def _check_reserved(quant_scale: Tensor | None, block_size: int, amax_output: bool) -> None:
    absent("yet", quant_scale=quant_scale)
    one_of("amax_output", amax_output, False)
    documented(block_size == 0, f"block_size must be 0, not {block_size}")


def _base_dtype(x1: Tensor, x2_scale: Tensor | None, output_dtype: torch.dtype | None) -> torch.dtype:
    if x2_scale is None:
        return x1.dtype
    if not x2_scale.is_floating_point():
        return torch.float16
    return checks.named_format("output_dtype", output_dtype or torch.bfloat16, WIDE_FLOATS).stored


def _quant_dtype(x1: Tensor, y_dtype: int | None) -> torch.dtype:
    quantised = x1.element_size() == 1
    checks.require(y_dtype is not None or not quantised, "y_dtype is needed with quantised inputs")
    dtype = x1.dtype if y_dtype is None else checks.named_format("y_dtype", y_dtype, WIDE_FLOATS).stored
    documented(quantised or dtype == x1.dtype, "y_dtype must be x1's dtype unless x1 is quantised")
    return dtype


def _gather_outputs(
    product: Product, dtype: torch.dtype, group: ProcessGroup, gather_output: bool
) -> tuple[Tensor, Tensor]:
    x1, rows = product.x1, group.size() * product.m
    return x1.new_empty((rows, product.n), dtype=dtype), x1.new_empty(
        (rows, x1.shape[1]) if gather_output else 0
    )


def _gather_and_multiply(
    product: Product,
    y: Tensor,
    gathered: Tensor,
    group: ProcessGroup,
    batches: int = 1,
    gathered_scale: Tensor | None = None,
) -> None:
    """The ranks' rows are stacked inside each of `batches` batches. An empty output is left alone."""
    ranks, m = group.size(), product.m
    if m == 0:
        return
    places = torch.arange(ranks * m).view(batches, ranks, -1).transpose(0, 1).flatten(1)
    own = product.row_scales
    scales = tiling.start_gather(own, group).wait() if own.numel() else own.expand(ranks, m, -1)
    if gathered_scale is not None and gathered_scale.numel():
        gathered_scale.view(-1)[places.flatten()] = scales.flatten()

    def finish(rows: slice, received: Tensor) -> None:
        place, x1_rows = places[:, rows].flatten(), received.flatten(0, 1)
        result = product.multiply(x1_rows, scales[:, rows].flatten(0, 1))
        rounded = result.to(y.dtype) if y.is_floating_point() else INT8.round(result.round_())
        y.flatten(0, -2).index_copy_(0, place, rounded)
        if gathered.numel():
            tiling.movable(gathered).flatten(0, -2).index_copy_(0, place, x1_rows)

    tiles = tiling.split(m, product.tile_count(ranks))
    tiling.overlap(tiles, lambda rows: tiling.start_gather(product.x1_rows[rows], group), finish)


def _scatter_output(product: Product, dtype: torch.dtype, group: ProcessGroup, reduce_op: str) -> Tensor:
    one_of("reduce_op", reduce_op, "sum")
    return product.x1.new_empty((checks.divides("m", product.m, group.size()), product.n), dtype=dtype)


def _multiply_and_scatter(product: Product, y: Tensor, group: ProcessGroup) -> None:
    tiling.reduce_scatter_rows(lambda rows: product.rows(rows).to(y.dtype), y, product.tile_count(), group)
