"""Run `pytest` in this folder. The ranks start once, for all of these tests."""

import pytest

FLAGS = {"plugin": "operators.py", "kernels": "kernels.py", "world_size": 2}
KNOWN_BUGS = {"one_row_past_a_tile": pytest.mark.xfail(reason="the last row is not summed", strict=True)}


@pytest.mark.mc2("LinearResidual.csv", marks=KNOWN_BUGS, **FLAGS)
def test_workbook(mc2_case):
    """Each row is a test. The plug-in fails it, so the body may be empty."""


@pytest.mark.mc2("LinearResidual", [{"m": m, "k": 256, "n": 64} for m in (2, 63, 64)], **FLAGS)
def test_rows_of_one_tile(mc2_case):
    assert mc2_case.unchecked_share == 0
