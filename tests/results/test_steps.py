import numpy as np
import pytest

from mc2_harness.results.steps import find_steps


def starts(levels, noise, rng):
    return [step.start for step in find_steps((levels * rng.lognormal(0, noise, len(levels))).tolist(), 0.1)]


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([100] * 20 + [130] * 10, [20]),
        ([100] * 40 + [150] * 6 + [100] * 44, [40, 46]),
        ([100] * 10 + [80] * 10 + [60] * 10, [10, 20]),
        ([100] * 10 + [300] + [100] * 10, []),
        ([100] * 10 + [150], [10]),
        ([100] * 20 + [105] * 20, []),
        ([100, 200], [1]),
        ([100], []),
    ],
)
def test_steps_are_found_where_they_are(levels, expected):
    assert starts(np.array(levels), 0.02, np.random.default_rng(0)) == expected


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.3])
def test_noise_alone_is_seldom_a_step(noise):
    rng = np.random.default_rng(1)
    assert sum(bool(starts(np.full(60, 100), noise, rng)) for _ in range(200)) <= 4


def test_a_move_within_the_noise_of_one_night_is_no_step():
    assert find_steps([100, 130], 0.1, noise=0.2) == []


def test_a_steady_drift_is_not_blamed_on_one_night():
    assert {step.is_gradual for step in find_steps([100 * 1.03**day for day in range(16)], 0.1)} == {True}
    assert [step.is_gradual for step in find_steps([100] * 8 + [130] * 8, 0.1)] == [False]
