"""MegaMoe through the real torch_npu and the mock of its package. Its shipped rows run with the others'."""

import pytest

from op_class.registry import operators
from tests.npu.sweeps import row, sweep
from tests.standin.machine import StandIn

pytestmark = pytest.mark.slow

NAME = "aclnnMegaMoe"
SMALL = {"ranks": 2, "m": 3, "e": 2, "top_k": 2, "hidden": 1024, "intermediate": 512}


@pytest.mark.parametrize("chip", ["910B", "910C"])
def test_a_case_gets_one_buffer_and_a_window_that_covers_it(tmp_path, chip):
    rows = [
        row(NAME, "roomy", {"max_tokens": 40_000}, **SMALL),
        row(NAME, "too_narrow", {"intermediate": 256}, **SMALL),
        row(NAME, "mx", mode="mx_e4m3", **SMALL),
    ]
    swept = sweep(StandIn(tmp_path, chip, packages=True), rows, "--soc", chip)
    assert [record.status for record in swept.run.records] == ["PASS", "SKIP", "SKIP"]
    symbols = "get_symm_buffer_for_mega_moe", NAME, "SymmBuffer.destroy"
    called = [call["symbol"] for call in swept.standin.calls(*symbols)]
    assert called[:6] == [symbols[0], *[NAME] * 4, symbols[2]]
    assert "The kernel refused it" in swept.record("too_narrow").message
    assert operators()[NAME](**rows[0][1], world_size=2).buffer_bytes(chip) > 200 << 20
