"""What a sweep makes of a row that the chip does not take."""

import pytest

from tests.npu.sweeps import row, sweep
from tests.standin.machine import Fault, StandIn

pytestmark = pytest.mark.slow

OP = "aclnnMatmulAlltoAll"
SIZES = {"ranks": 2, "m": 8, "k": 256, "n": 16}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    standin = StandIn(tmp_path_factory.mktemp("910B"), faults=(Fault(OP, 161002),))
    rows = [
        row(OP, "transposed", **SIZES, transposed=True),
        row(OP, "legal", **SIZES),
        row("aclnnGroupedMatMulAlltoAllv", "newest_only", **SIZES, e=2, k2=1, n2=1),
    ]
    return sweep(standin, rows)


def test_a_refusal_is_a_skip_only_if_a_rule_explains_it(swept):
    skipped = swept.record("transposed")
    assert skipped.status == "SKIP" and "on 910B and 910C, x2 is not transposed" in skipped.message
    assert swept.record("legal").status == "ERROR"


def test_910b_is_asked_for_the_only_mode_of_its_grouped_matmul(swept):
    record = swept.record("newest_only")
    assert (
        record.status in ("PASS", "SKIP") and "not documented for 910B" in f"{record.message} {record.notes}"
    )
    assert not swept.standin.calls("aclnnGroupedMatMulAlltoAllv")
