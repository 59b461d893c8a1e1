"""Dynamic quantisation: each row is scaled so that its largest magnitude becomes the largest code."""

from typing import NamedTuple

import torch
from torch import Tensor

from mc2_harness.tensors.formats import FP32, Format

# A value this near to a tie may take either code, since a kernel scales it in fp32.
_TIE = 8 * FP32.unit_roundoff
# Outside these peaks, fp32 cannot hold both a row's scale and its reciprocal.
_LEAST_PEAK, _LARGEST_PEAK = 2.0**-110, 2.0**127


class QuantisedRows(NamedTuple):
    codes: Tensor
    scales: Tensor
    """[M, 1], in fp32."""
    tie_variance: Tensor
    """Of each code. It is 0 where every correct kernel gives that code."""
    undefined: Tensor
    """[M, 1]: the rows that have no usable scale, as with NaN or inf."""


def scaled_rows(rows: Tensor, codes: Format) -> tuple[Tensor, Tensor]:
    """The rows before they are rounded, and their scales. A row of zeros stays so."""
    scales = rows.abs().amax(-1, keepdim=True) / codes.largest
    return rows / scales.clamp(min=torch.finfo(torch.float32).tiny), scales


def exact_rows(rows: Tensor, codes: Format) -> QuantisedRows:
    """Of float64 rows."""
    peaks = rows.abs().amax(-1, keepdim=True)
    undefined = ~((peaks == 0) | ((peaks >= _LEAST_PEAK) & (peaks <= _LARGEST_PEAK)))
    scaled, scales = scaled_rows(rows.masked_fill(undefined, 0), codes)

    def nearest(factor: float) -> Tensor:
        return codes.round(scaled * factor if codes.is_float else (scaled * factor).round())

    step = nearest(1 + _TIE).double() - nearest(1 - _TIE).double()
    return QuantisedRows(nearest(1), scales.float(), step.square_() / 2, undefined)
