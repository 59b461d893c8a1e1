"""Seeded timings, and records that hold them."""

import numpy as np

from mc2_harness.results.timing import Timing
from mc2_harness.results.timing_statistics import Work, measurement
from tests.results import samples as stored


def timing(rng, fused_us=100.0, cascade_us=150.0, noise=0.08, samples=60, **fields):
    """Two ranks, with skewed noise and a stray 4x outlier in every twenty samples."""

    def measured(median_us):
        times = median_us * rng.lognormal(0, noise, (samples, 2))
        times[rng.random(samples) < 0.05] *= 4
        return measurement(times, 1.0, Work())

    return Timing(fused=measured(fused_us), cascade=measured(cascade_us), **fields)


def steady_timing(fused_us, cascade_us, **fields):
    """Rank 1 takes exactly these times, and rank 0 half of them."""
    return Timing(
        fused=measurement(np.tile([fused_us / 2, fused_us], (20, 1)), 3.0, Work()),
        cascade=measurement(np.tile([cascade_us / 2, cascade_us], (20, 1)), 4.0, Work()),
        **fields,
    )


def record(timing, number=1, **fields):
    defaults = {"case_name": f"case{number}", "fingerprint": "f", "purpose": "performance", "device": "cpu"}
    return stored.record(number, timing=timing, **defaults | fields)
