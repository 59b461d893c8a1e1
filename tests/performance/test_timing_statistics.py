import numpy as np
import pytest

from mc2_harness.results.timing_statistics import (
    Work,
    bus_bytes,
    is_settled,
    measurement,
    median_interval,
    steadily_slow_rank,
)


@pytest.mark.parametrize(
    ("count", "places"), [(1, (1, 1)), (5, (1, 5)), (6, (1, 6)), (9, (2, 8)), (20, (6, 15)), (100, (40, 61))]
)
def test_interval_is_that_of_the_sign_test_tables(count, places):
    assert median_interval(np.arange(count, 0.0, -1)) == places


def test_interval_covers_the_median_of_skewed_times_95_times_in_100():
    rng = np.random.default_rng(0)
    intervals = [median_interval(rng.lognormal(0, 1, 50)) for _ in range(2000)]
    assert 0.95 <= np.mean([low <= 1 <= high for low, high in intervals]) <= 0.98


def test_interval_of_thousands_of_samples_does_not_overflow():
    assert median_interval(np.arange(1.0, 2001)) == (956, 1045)


def test_the_slowest_rank_of_each_sample_counts():
    measured = measurement(np.array([[10.0, 30], [20, 10], [10, 400]]), 0, Work())
    assert (measured.samples_us, measured.median_us) == ([30, 20, 400], 30)
    assert (measured.rank_medians_us, measured.slowest_rank, measured.rank_spread) == ([10, 30], 1, 2)
    assert (measured.tflops, measured.bus_gb_per_s) == (None, None)


def test_rates():
    work = Work(flops=2 * 1000**3, bus_bytes=bus_bytes("all_reduce", 4_000_000, 8))
    measured = measurement(np.full((3, 8), 100.0), 0, work)
    assert (measured.tflops, measured.bus_gb_per_s) == (20, 70)


@pytest.mark.parametrize("collective", ["all_gather", "reduce_scatter", "all_to_all"])
def test_other_collectives_cross_the_bus_once(collective):
    assert bus_bytes(collective, 800, 8) == 700


@pytest.mark.parametrize(
    ("samples", "noise", "settled"), [(19, 0.0, False), (20, 0.01, True), (20, 0.2, False), (1000, 0.2, True)]
)
def test_sampling_stops_when_the_interval_is_within_3_percent(samples, noise, settled):
    times = np.random.default_rng(1).lognormal(4, noise, (samples, 1))
    assert is_settled(measurement(times, 0, Work())) == settled


def test_only_a_steadily_slow_rank_is_named():
    rng = np.random.default_rng(2)
    computing, calls = 100 * rng.lognormal(0, 0.03, (40, 8)), np.full((40, 8), 150.0)
    assert steadily_slow_rank(computing, calls) is None
    computing[:25, 5] *= 1.3
    assert steadily_slow_rank(computing, calls) is None
    computing[25:, 5] *= 1.3
    assert steadily_slow_rank(computing, calls) == 5
    assert steadily_slow_rank(computing, calls * 100) is None
    assert steadily_slow_rank(computing, calls * rng.uniform(1, 2, (40, 1))) is None
    assert steadily_slow_rank(computing[:5], calls[:5]) is None
    assert steadily_slow_rank(computing[:, 5:6], calls[:, 5:6]) is None
