"""Values that are quantised on the way, and what that does to them. Plain torch, for any device."""

from dataclasses import replace
from math import floor, log2

import torch
import torch.nn.functional as F
from torch import Tensor

from mc2_harness.golden import noise
from mc2_harness.golden.values import Value
from mc2_harness.tensors.formats import E2M1, E4M3, E5M2, E8M0, INT8, MX_BLOCK, Format

CODE_FORMATS = (INT8, E4M3, E5M2, E2M1)
_EXPONENT_BITS = 0x7F800000
# A kernel's peak may lie this much below the true one. Across a power of two, that halves an MX scale.
_LOWEST_PEAK = 1 - 2**-5
# An int8 error is uniform within a step. Twice its variance keeps the least lucky sum under 6 units.
_INT8_MARGIN = 2


def there_and_back(values: Tensor, codes: Format) -> Tensor:
    """Of fp32 values."""
    if not values.numel():
        return values
    if codes is INT8:
        factors = INT8.largest / values.abs().amax(-1, keepdim=True).clamp(min=2.0**-120)
        return (values * factors).round() / factors
    scales = _mx_scales(values, codes)
    scaled = (values / scales).clamp(-codes.largest, codes.largest)
    steps = _binade(scaled).div(2**codes.mantissa_bits).clamp(min=codes.smallest)
    return (scaled / steps).round().mul(steps).mul(scales)


def truth_of(x: Value, codes: Format, with_noise: bool) -> Value:
    """The MX codes of an input are certain. Others depend on a kernel's roundings, and count as noise."""
    if x.is_copy and codes is not INT8:
        return replace(x, data=x.format.round(there_and_back(x.data.float(), codes)))
    x = replace(noise.lifted(x, with_noise), lossy=True)
    if not x.layers or not x.data.numel():
        return x
    magnitude = x.data.abs()
    if codes is INT8:
        variance = (magnitude.amax(-1, keepdim=True) / INT8.largest).square() * (_INT8_MARGIN / 12)
    else:
        scales = _mx_scales(magnitude.float() * _LOWEST_PEAK, codes).double()
        clipped = (magnitude - codes.largest * scales).clamp_(min=0)
        variance = noise.rounding_variance(magnitude / scales, codes) * scales.square() + clipped.square()
    # In both cases, the usual error has half of that variance.
    return noise.widened(x, variance, typical_share=0.5)


def _mx_scales(values: Tensor, codes: Format) -> Tensor:
    """One for each value."""
    width = values.shape[-1]
    blocks = torch.unflatten(F.pad(values.abs(), (0, -width % MX_BLOCK)), -1, (-1, MX_BLOCK))
    scales = (_binade(blocks.amax(-1)) / 2 ** floor(log2(codes.largest))).clamp(min=E8M0.smallest)
    return per_element(scales, width)


def per_element(scales: Tensor, width: int) -> Tensor:
    return scales[..., None].expand(*scales.shape, MX_BLOCK).flatten(-2)[..., :width]


def _binade(values: Tensor) -> Tensor:
    """The largest power of two that is not above each magnitude."""
    return (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
