"""Quantised matmuls beside an even all-to-all. As in CANN, x2's dtype decides where the bias goes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mc2_harness.devices.cpu_kernels import checks, tiling
from mc2_harness.devices.cpu_kernels.checks import (
    FP8,
    HALF,
    MAX_AXIS,
    WIDE_FLOATS,
    documented,
    one_of,
    require,
)
from mc2_harness.devices.cpu_kernels.products import Product
from mc2_harness.devices.cpu_kernels.quantised import GivenTensor, Operands
from mc2_harness.tensors.formats import E5M2, E8M0, FP32, INT4, INT8, Format
from op_class.all_to_all.cpu_kernels import scatter_columns

_PER_CHANNEL, _PER_TOKEN, _MX, _DYNAMIC = 2, 3, 6, 7


def npu_quant_matmul_all_to_all(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    common_scale: Tensor | None = None,
    x1_offset: Tensor | None = None,
    x2_offset: Tensor | None = None,
    x1_quant_mode: int | None = None,
    x2_quant_mode: int | None = None,
    common_quant_mode: int | None = None,
    group_sizes: list[int] | None = None,
    all2all_axes: list[int] | None = None,
    comm_quant_dtype: int | None = None,
    x1_dtype: int | None = None,
    x2_dtype: int | None = None,
    x1_scale_dtype: int | None = None,
    x2_scale_dtype: int | None = None,
    output_scale_dtype: int | None = None,
    comm_scale_dtype: int | None = None,
    y_dtype: int | None = None,
    comm_mode: str | None = None,
) -> Iterator[Tensor]:
    """Rank r stacks column block r of every rank's scaled product."""
    group = checks.communicator(hcom, world_size, comm_mode)
    checks.absent("yet", common_scale=common_scale, x1_offset=x1_offset, x2_offset=x2_offset)
    one_of("all2all_axes", all2all_axes or None, None, [-1, -2])
    modes = x1_quant_mode or _PER_TOKEN, x2_quant_mode or _PER_CHANNEL
    one_of("the quant modes", modes, (_PER_TOKEN, _PER_CHANNEL), (_MX, _MX))
    checks.dimensions("x1", x1, 2)
    rows, row_scale = GivenTensor("x1", x1, x1_dtype), GivenTensor("x1_scale", x1_scale, x1_scale_dtype)
    weight = _Weight(GivenTensor("x2", x2, x2_dtype), x2_scale, x2_scale_dtype, modes[1], bias, group_sizes)
    product = weight.product(rows, row_scale)
    y = x1.new_empty(
        world_size * product.m, checks.divides("n", product.n, world_size), dtype=_dtype(y_dtype)
    )
    yield y
    scatter_columns(product, y, group)


def npu_all_to_all_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    all2all_out_flag: bool = True,
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    common_scale: Tensor | None = None,
    x1_offset: Tensor | None = None,
    x2_offset: Tensor | None = None,
    x1_quant_mode: int | None = None,
    x2_quant_mode: int | None = None,
    common_quant_mode: int | None = None,
    group_sizes: list[int] | None = None,
    all2all_axes: list[int] | None = None,
    comm_quant_dtype: int | None = None,
    x1_quant_dtype: int | None = None,
    x1_dtype: int | None = None,
    x2_dtype: int | None = None,
    x1_scale_dtype: int | None = None,
    x2_scale_dtype: int | None = None,
    output_scale_dtype: int | None = None,
    comm_scale_dtype: int | None = None,
    y_dtype: int | None = None,
    comm_mode: str | None = None,
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Joins row block r of every rank's x1, quantises the rows if they are not, and multiplies."""
    group = checks.communicator(hcom, world_size, comm_mode)
    checks.absent("yet", common_scale=common_scale, x1_offset=x1_offset, x2_offset=x2_offset)
    one_of("all2all_axes", all2all_axes or None, None, [-2, -1])
    mode, weight_mode = modes = x1_quant_mode or _DYNAMIC, x2_quant_mode or _PER_CHANNEL
    one_of("the quant modes", modes, (_DYNAMIC, _PER_CHANNEL), (_PER_TOKEN, _PER_CHANNEL), (_MX, _MX))
    checks.dimensions("x1", x1, 2)
    checks.dimensions("x2", x2, 2)
    documented(x1.is_contiguous(), "x1 must be contiguous")
    m = checks.divides("m", x1.shape[0], world_size)
    joined = x1.new_empty(m, world_size * x1.shape[1])
    weight = _Weight(_given("x2", x2, x2_dtype), x2_scale, x2_scale_dtype, weight_mode, bias, group_sizes)
    rows = _given("x1", joined, x1_dtype)
    if mode == _DYNAMIC:
        element = checks.typed("x1", x1, HALF)
        codes = weight.x2.typed(INT8, INT4, *FP8)
        if codes.is_float:
            codes = (
                E5M2 if x1_quant_dtype is None else checks.named_format("x1_quant_dtype", x1_quant_dtype, FP8)
            )
        if x1_scale is not None:
            checks.typed("x1_scale", x1_scale, (element,))
            checks.shaped("x1_scale", x1_scale, joined.shape[1:])
        require(codes is not INT4 or joined.shape[1] % 2 == 0, "int4 needs an even k")
        held = joined.new_empty(m, joined.shape[1] * codes.bits // 8, dtype=codes.stored)
        rows, scales = GivenTensor("x1", held, codes.code), x1.new_empty(m, dtype=torch.float32)
    else:
        sent_scales = checks.given("x1_scale", x1_scale, "with a quantised x1")
        if mode == _MX:
            k = x1.shape[1] * (2 if x1_dtype else 1)
            require(k % 64 == 0, f"MX needs a k that is a multiple of 64, not {k}")
            checks.shaped("x1_scale", sent_scales, (x1.shape[0], k // 64, 2))
            scales = sent_scales.new_empty(m, world_size * (k // 64), 2)
        else:
            checks.shaped("x1_scale", sent_scales, x1.shape[:1])
            scales = sent_scales[group.rank() * m : (group.rank() + 1) * m]
    product = weight.product(rows, GivenTensor("x1_scale", scales, x1_scale_dtype))
    y = product.new_output(_dtype(y_dtype))
    yield y, joined if all2all_out_flag else None

    def join(sent: Tensor, whole: Tensor) -> None:
        received = tiling.start_exchange(tiling.movable(sent).unflatten(0, (world_size, m)), group).wait()
        tiling.movable(whole).copy_(received.transpose(0, 1).flatten(1, 2))

    join(x1, joined)
    if mode == _MX:
        join(sent_scales, scales)
    elif mode == _DYNAMIC and joined.numel():
        _quantise(joined.float() if x1_scale is None else joined.float() * x1_scale, codes, held, scales)
    product.fill(y)


class _Weight:
    """x2, with all that belongs to its columns."""

    def __init__(
        self,
        x2: GivenTensor,
        scale: Tensor | None,
        scale_dtype: int | None,
        mode: int,
        bias: Tensor | None,
        group_sizes: list[int] | None,
    ) -> None:
        self.x2, self._bias, self._group_sizes, self._is_mx = x2, bias, group_sizes, mode == _MX
        self._scale = GivenTensor("x2_scale", scale, scale_dtype)
        self._scale.typed(E8M0 if self._is_mx else FP32)
        checks.dimensions("x2_scale", self._scale.needed(), 3 if self._is_mx else 1)
        if self._is_mx:  # It comes as it is stored.
            self._scale = GivenTensor("x2_scale", self._scale.needed().transpose(0, 1), scale_dtype)

    def product(self, x1: GivenTensor, x1_scale: GivenTensor) -> Product:
        operands = Operands(x1, self.x2, x1_scale, self._scale, self._bias, self._group_sizes)
        is_float = operands.formats()[1].is_float
        product = operands.product(float_bias_first=is_float)
        product.check_bias(WIDE_FLOATS)
        if not self._is_mx:
            checks.shaped("x1_scale", x1_scale.needed(), (product.m,))
            checks.shaped("x2_scale", self._scale.needed(), (product.n,))
        checks.documented_range("k", product.k, 1, MAX_AXIS)
        documented(is_float or self._bias is not None, "integer inputs need a bias")
        documented(not self._is_mx or product.x2_transposed, "MX needs a transposed x2")
        return product


def _given(name: str, matrix: Tensor, code: int | None) -> GivenTensor:
    """An int32 holds eight int4."""
    if matrix.dtype != torch.int32:
        return GivenTensor(name, matrix, code)
    is_transposed = matrix.stride() == (1, matrix.shape[0]) and matrix.shape[1] > 1
    pairs = matrix.t().view(torch.int8).t() if is_transposed else matrix.view(torch.int8)
    return GivenTensor(name, pairs, INT4.code)


def _quantise(rows: Tensor, codes: Format, held: Tensor, scales: Tensor) -> None:
    """Fills `held` with the codes of the rows, and `scales` with one for each row."""
    peaks = rows.abs().max(1).values
    scales.copy_(peaks / codes.largest)
    stretched = rows * torch.where(peaks > 0, codes.largest / peaks, 0)[:, None]
    held.copy_(codes.encode(codes.round(stretched if codes.is_float else stretched.round())))


def _dtype(y_dtype: int | None) -> torch.dtype:
    return torch.float32 if y_dtype is None else checks.named_format("y_dtype", y_dtype, WIDE_FLOATS).stored
