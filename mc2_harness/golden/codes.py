"""Quantised floats whose codes are defined exactly. Only a value at a tie may take either neighbour."""

import torch
from torch import Tensor

from mc2_harness.golden import noise
from mc2_harness.golden.values import Value
from mc2_harness.tensors.formats import E8M0, Format

# A value is at a tie if so many noise units can change its code.
_REACH = 4


def nearest(values: Tensor, out: Format) -> Tensor:
    """Values beyond the format saturate."""
    # e8m0 truncates to a power of two. The factor moves its steps to the middles between them.
    return out.round((values * (4 / 3) if out is E8M0 else values).clamp(-out.largest, out.largest))


def quantised(x: Value, out: Format) -> Value:
    """The truth of `ops.quantise`."""
    result = Value(nearest(x.data, out).double(), out, lossy=True, shares_noise=x.shares_noise)
    if not x.layers:
        return result
    reach = noise.passed_on(x).sqrt().mul_(_REACH)
    above, below = ((nearest(x.data + move, out) - result.data).abs_() for move in (reach, -reach))
    # With half a step as the unit, a kernel may break every tie the other way.
    return noise.start(result, torch.maximum(above, below).div_(2).square_())
