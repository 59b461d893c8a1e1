"""Every threshold of the verdict. Imports no torch, so that the command line can list the standards."""

from typing import NamedTuple

STANDARDS = ("established", "precision-2.0", "L0", "L1", "L2", "ecosystem")


class DtypeLimits(NamedTuple):
    small: float
    """Established and precision-2.0: values below this are judged by counting the wrong ones."""
    small_error: float
    cascade_error: float
    """Precision-2.0: the relative error at which an element of the cascade counts as wrong."""
    level_small: float
    """L0 to L2: as `small`, and also the least denominator of a ratio."""
    level_small_error: float
    rtol: float
    """Ecosystem, with `atol` and `cap`."""
    atol: float
    cap: float


class RatioLimits(NamedTuple):
    """How many times the cascade's error the kernel's may be."""

    largest: float
    mean: float
    rms: float
    small_count: float


class TwoWayLimits(NamedTuple):
    error: float
    bad_share: float
    worst: float
    """The error that no bad element may exceed."""


BY_DTYPE = {
    "torch.float16": DtypeLimits(1e-3, 1e-5, 0.01, 2**-11, 2**-16, 2**-9, 2**-9, 0.1),
    "torch.bfloat16": DtypeLimits(1e-3, 1e-5, 0.008, 2**-8, 2**-16, 2**-6, 2**-6, 1.0),
    "torch.float32": DtypeLimits(1e-6, 1e-9, 0.0005, 2**-14, 2**-30, 2**-10, 2**-16, 0.01),
}
RATIOS = {
    "established": RatioLimits(10, 2, 2, 2),
    "precision-2.0": RatioLimits(10, 2, 2, 2),
    "L0": RatioLimits(10, 2, 2, 2),
    "L1": RatioLimits(5, 1.5, 1.5, 2),
    "L2": RatioLimits(2, 1.2, 1.2, 2),
}
TWO_WAY = {
    "B-cascade": TwoWayLimits(0.005, 0.005, 2),
    "B-reference": TwoWayLimits(0.001, 0.001, 0),
}

TWO_WAY_INFINITY = 65504.0
TWO_WAY_LEAST_MAGNITUDE = 2**-14
TWO_WAY_EPSILON = 1e-9
RULE_A_LEAST_SMALL_ELEMENTS = 100_000
RULE_A_PRIME_LEAST_CASCADE_COUNT = 100
PRECISION_2_EPSILON = 2**-23
PRECISION_2_RATIO_TO_ZERO = 10_000.0
PRECISION_2_UNUSABLE_WRONG_SHARE = 0.9
PRECISION_2_UNUSABLE_SMALL_SHARE = 0.7
LEVEL_EPSILON = 1e-7
ECOSYSTEM_MATCHING_SHARE = 0.99
# A saved cascade further than this from the saved reference, in RMS, was computed from other inputs.
UNRELATED_SHARE_OF_SPREAD = 0.5
UNRELATED_SHARE_OF_SIZE = 0.02

# The default verdict. Errors are in noise units; correct kernels stay under 4.
ELEMENT_UNITS = 6.0
TIMES_THE_CASCADE = 2.0
UNUSABLE_CASCADE_UNITS = 20.0
# With fewer distinct values, chance decides the RMS error.
LEAST_DISTINCT_VALUES = 256
# How far the output's slope against the truth may be from 1.
LEAST_SLOPE_ERROR = 0.01
# The mean error in one direction: as a share of the RMS error, and in noise units.
LEAST_LEAN = 0.35
LEAST_LEAN_UNITS = 0.15
LEAST_DISTINCT_ROWS = 16
# Where a row's errors may have one cause, rows count and not elements.
LEAST_ROWS_OF_SHARED_NOISE = 256
LAST_ROUNDING_SHARE = 0.9
SHARED_SLOPE_UNITS = 3.0
LEAST_CODE_LEAN_UNITS = 0.5
# As many as fp8 has.
NARROW_MANTISSA_BITS = 3
# An element counts as unchecked if an error of this share would pass.
UNCHECKED_ERROR = 0.25
# One step of the output's format is up to 3.5 units, and two correct results often differ by one.
SCREEN_UNITS = 4.0
