"""The baseline's comparison does real work: it tells a right result from a wrong one."""

import numpy as np
import pytest

from benchmarks.cost.three_way import passes

LARGEST = float(np.finfo(np.float16).max)
REFERENCE = np.random.default_rng(0).uniform(-8, 8, 400_000).astype(np.float32)
REFERENCE[:100_000] = 0
CASCADE = REFERENCE.astype(np.float16).astype(np.float32)


def test_a_result_that_rounds_the_other_way_passes():
    assert passes(2 * REFERENCE - CASCADE, CASCADE, REFERENCE, LARGEST)


@pytest.mark.parametrize(
    ("where", "error"),
    [
        pytest.param(-1, 0.05, id="one element"),
        pytest.param(-1, np.nan, id="nan"),
        pytest.param(slice(100_000, None), 0.003, id="every element a little"),
        pytest.param(slice(-4000, None), 0.015, id="only the rms"),
        pytest.param(0, 1e-4, id="a small value"),
    ],
)
def test_a_wrong_result_fails(where, error):
    fused = CASCADE.copy()
    fused[where] += error
    assert not passes(fused, CASCADE, REFERENCE, LARGEST)
