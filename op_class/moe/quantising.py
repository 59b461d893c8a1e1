"""The quantised forms in which tokens travel, as steps of a golden."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Value
from mc2_harness.tensors.formats import E8M0, FP32, INT8, MX_BLOCK, Format, as_format

NONE, STATIC, PER_TOKEN, PER_GROUP, MX = range(5)
GROUP = 128
RETURN_GROUP = 8
# Keeps a peak that is a power of two in its binade under rounding noise. A token has 11 bits at most.
_PEAK_MARGIN = 1 + 2**-13
# The inverse of a scale must fit in fp32 too.
_LEAST_STEP = 2.0**-100


class Quant(NamedTuple):
    mode: int
    """quant_mode. With NONE and a dtype, x is quantised already."""
    dtype: str = ""
    """Of expand_x."""
    scales: str = ""
    """`scales` has "one" value, or one for each "channel" or "expert".

    With a quantised x, it has one for each "token", "group" or "mx" block.
    """

    @property
    def format(self) -> Format:
        return as_format(self.dtype)


QUANTS = {
    "none": Quant(NONE),
    "int8": Quant(PER_TOKEN, "int8"),
    "int8_smooth": Quant(PER_TOKEN, "int8", "expert"),
    "e4m3": Quant(PER_TOKEN, "fp8_e4m3fn"),
    "e5m2_smooth": Quant(PER_TOKEN, "fp8_e5m2", "expert"),
    "static_int8": Quant(STATIC, "int8", "one"),
    "static_int8_channel": Quant(STATIC, "int8", "channel"),
    "static_int8_expert": Quant(STATIC, "int8", "expert"),
    "static_hif8": Quant(STATIC, "hif8", "one"),
    "group_e4m3_smooth": Quant(PER_GROUP, "fp8_e4m3fn", "expert"),
    "group_e5m2": Quant(PER_GROUP, "fp8_e5m2"),
    "mx_e4m3": Quant(MX, "fp8_e4m3fn"),
    "mx_e5m2": Quant(MX, "fp8_e5m2"),
    "mx_e2m1": Quant(MX, "fp4_e2m1"),
    "given_int4": Quant(NONE, "int32", "token"),
    "given_e4m3": Quant(NONE, "fp8_e4m3fn", "group"),
    "given_hif8": Quant(NONE, "hif8", "group"),
    "given_mx_e5m2": Quant(NONE, "fp8_e5m2", "mx"),
    "given_mx_e2m1": Quant(NONE, "fp4_e2m1", "mx"),
}
# The other dtype and smoothing of each form. A workbook may name them, but generated cases do not.
RARE_QUANTS = {
    "e4m3_smooth": Quant(PER_TOKEN, "fp8_e4m3fn", "expert"),
    "e5m2": Quant(PER_TOKEN, "fp8_e5m2"),
    "group_e4m3": Quant(PER_GROUP, "fp8_e4m3fn"),
    "group_e5m2_smooth": Quant(PER_GROUP, "fp8_e5m2", "expert"),
    "mx_e1m2": Quant(MX, "fp4_e1m2"),
    "given_e5m2": Quant(NONE, "fp8_e5m2", "group"),
    "given_mx_e4m3": Quant(NONE, "fp8_e4m3fn", "mx"),
    "given_mx_e1m2": Quant(NONE, "fp4_e1m2", "mx"),
}


def mx_blocks(hidden: int) -> int:
    return 2 * -(-hidden // (2 * MX_BLOCK))


def quantised(
    ops: SmallOps, rows: Value, quant: Quant, smoothing: Value | None
) -> tuple[Value, Value | None]:
    """The codes of each row, and its dynamic scales if the mode has them."""
    element = quant.format
    # An int8 code may be one off. Other codes must be the nearest.
    carrier = INT8 if element is INT8 else FP32
    if quant.mode == STATIC:
        stretched, scales = ops.apply(torch.mul, rows, smoothing, out=carrier), None
    elif quant.mode == MX:
        stretched, powers = ops.apply(_by_mx_scales, rows, element, out=FP32)
        scales = ops.quantise(powers, E8M0)
    else:
        width = GROUP if quant.mode == PER_GROUP else rows.shape[1]
        stretched, scales = ops.apply(_by_peaks, rows, smoothing, element, width, out=(carrier, FP32))
        scales = scales if quant.mode == PER_GROUP else scales.map(lambda column: column[:, 0])
    return stretched if element is INT8 else ops.quantise(stretched, element), scales


def without_zero_runs(rows: Tensor, quant: Quant) -> Tensor:
    """A dynamic scale divides by its run's peak, and CANN does not say what a run of zeros gives."""
    if quant.mode not in (PER_TOKEN, PER_GROUP):
        return rows
    runs = rows.split(GROUP, 1) if quant.mode == PER_GROUP else [rows]
    return torch.cat([run.masked_fill(~run.any(1, keepdim=True), 1) for run in runs], 1)


def exact_in_int8(rows: Tensor) -> Tensor:
    """Rows of about the same values, which are int8 codes times a power of two. Each has a code of 127."""
    values = rows.double().nan_to_num(0, 0, 0)
    values[:, :1] += ~values.any(1, keepdim=True)  # a row of zeros has no int8 form
    peaks = F.pad(values, (0, 1)).abs().amax(1, keepdim=True)
    # Neighbours get different scales, so that one in the wrong row shows.
    exponents = (peaks / INT8.largest).log2().floor() - torch.arange(len(rows))[:, None] % 3
    steps = exponents.exp2().clamp(min=max(torch.finfo(rows.dtype).tiny, _LEAST_STEP))
    return ((values / peaks * INT8.largest).round() * steps).to(rows.dtype)


def through_int8(ops: SmallOps, rows: Value, width: int, scale_dtype: Format) -> Value:
    """What is left of the rows after they travel with one scale for so many columns."""
    stretched, scales = ops.apply(_by_peaks, rows, None, INT8, width, out=(FP32, scale_dtype))
    restored: Value = ops.apply(_restored, ops.cast(stretched, INT8), scales, width, out=rows.format)
    return restored


def through_mx(ops: SmallOps, rows: Value, dtype: str) -> Value:
    codes, scales = quantised(ops, rows, Quant(MX, dtype), None)
    restored: Value = ops.apply(_restored, codes, scales, MX_BLOCK, out=FP32)
    return restored


def _blocks(rows: Tensor, width: int, count: int) -> Tensor:
    return F.pad(rows, (0, count * width - rows.shape[1])).view(len(rows), count, width)


def _by_peaks(rows: Tensor, smoothing: Tensor | None, element: Format, width: int) -> tuple[Tensor, Tensor]:
    """Stretches each run of columns over the whole format."""
    blocks = _blocks(rows if smoothing is None else rows * smoothing, width, -(-rows.shape[1] // width))
    peaks = blocks.abs().amax(-1, keepdim=True)
    stretched = blocks / peaks.clamp(min=FP32.smallest) * element.largest
    return stretched.flatten(1)[:, : rows.shape[1]], peaks[..., 0] / element.largest


def _by_mx_scales(rows: Tensor, element: Format) -> tuple[Tensor, Tensor]:
    blocks = _blocks(rows, MX_BLOCK, mx_blocks(rows.shape[1]))
    binades = (blocks.abs().amax(-1, keepdim=True) * _PEAK_MARGIN).log2().floor()
    scales = (binades - math.floor(math.log2(element.largest))).exp2().clamp(min=E8M0.smallest)
    return (blocks / scales).flatten(1)[:, : rows.shape[1]], scales[..., 0]


def _restored(codes: Tensor, scales: Tensor, width: int) -> Tensor:
    return (_blocks(codes, width, scales.shape[1]) * scales[..., None]).flatten(1)[:, : codes.shape[1]]
