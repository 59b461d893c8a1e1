"""What a sweep makes of a row that the chip does not take."""

import pytest

from op_class.parts.modes import Mode
from tests.npu.sweeps import row, sweep, tensor
from tests.standin.machine import Fault, StandIn

pytestmark = pytest.mark.slow

OP = "aclnnMatmulAlltoAll"
WITH_MX = ("aclnnAllGatherMatmulV2", "aclnnQuantMatmulAllReduceV4")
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


@pytest.fixture(scope="module")
def on_910d(tmp_path_factory):
    mode = Mode.of(dtype="fp8_e4m3fn", out="bf16", blocking="mx")
    rows = [row(op, op, **SIZES, mode=mode) for op in WITH_MX]
    rows.append(row("aclnnQuantAllReduce", "in_subgroups", {"subgroups": 2}, m=8, h=1024))
    return sweep(StandIn(tmp_path_factory.mktemp("910D"), "910D", packages=True), rows)


@pytest.mark.parametrize("op", WITH_MX)
def test_mx_scales_lie_as_an_untransposed_weight_does(on_910d, op):
    on_910d.assert_passed_through(op, op, x2_scale=tensor("float8_e8m0", 4, 16, 2))


def test_a_row_that_cann_would_get_wrong_is_not_tried(on_910d):
    skipped = on_910d.record("in_subgroups")
    assert skipped.status == "SKIP" and "subgroups" in skipped.message
    assert not on_910d.standin.calls("aclnnQuantAllReduce")
