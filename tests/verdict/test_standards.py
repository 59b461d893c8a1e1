"""Each standard, on both sides of each of its limits. Errors are whole numbers of ULPs, so nothing rounds."""

import subprocess
import sys
from math import inf, nan

import pytest
import torch

from mc2_harness.verdict.standards import objection, precision_2_ratios
from mc2_harness.verdict.thresholds import STANDARDS

ULP = 2.0**-10  # of fp16 at 1
RULES = ("A", "A'", "A-fp32", "B-cascade", "B-reference")
EVERY_RULE = [("established", rule) for rule in RULES] + [(name, "A") for name in STANDARDS[1:]]


def judge(standard, actual, cascade, truth, rule="A", dtype=torch.float16):
    return objection(
        standard,
        actual=torch.tensor(actual, dtype=dtype),
        cascade=torch.tensor(cascade, dtype=dtype),
        truth=torch.tensor(truth, dtype=torch.float64),
        established_rule=rule,
        copied=False,
    )


def judge_errors(standard, ulps, cascade_ulps=1):
    """The truth is 1 everywhere, and the cascade is always wrong by the same amount."""
    count = len(ulps)
    return judge(standard, [1 + n * ULP for n in ulps], [1 + cascade_ulps * ULP] * count, [1.0] * count)


def test_the_names_need_no_torch():
    code = "import sys, mc2_harness.verdict.thresholds; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("standard", "limit"), [("established", 10), ("precision-2.0", 10), ("L0", 10), ("L1", 5), ("L2", 2)]
)
def test_largest_error(standard, limit):
    assert judge_errors(standard, [4 * limit - 1] + [0] * 99, cascade_ulps=4) is None
    assert "largest" in judge_errors(standard, [4 * limit + 1] + [0] * 99, cascade_ulps=4)


@pytest.mark.parametrize(
    ("standard", "limit"), [("established", 2), ("precision-2.0", 2), ("L0", 2), ("L1", 1.5), ("L2", 1.2)]
)
def test_mean_and_rms_error(standard, limit):
    ulps = round(10 * limit)
    assert judge_errors(standard, [ulps] * 9 + [ulps - 1], cascade_ulps=10) is None
    assert "mean" in judge_errors(standard, [ulps] * 9 + [ulps + 1], cascade_ulps=10)
    # Half the elements wrong by x: the mean is x / 2 and the RMS x / 1.414.
    assert judge_errors(standard, [int(1.4 * ulps), 0], cascade_ulps=10) is None
    assert "RMS" in judge_errors(standard, [int(1.4 * ulps) + 1, 0], cascade_ulps=10)


def test_only_the_levels_have_a_floor_under_an_exact_cascade():
    one_ulp = [1] + [0] * 9
    assert judge_errors("established", one_ulp, 0) == (
        "the largest error is 0.000977, more than 10 times the cascade's 0"
    )
    assert judge_errors("precision-2.0", one_ulp, 0)
    assert judge_errors("L1", one_ulp, 0) is None
    assert "largest" in judge_errors("L1", [3] + [0] * 9, 0)  # above 5 * 2^-11


def judge_small(standard, wrong, cascade_wrong, count, rule="A", error=2e-5):
    """`count` zeros, and one large element whose error hides theirs from the RMS."""
    actual, cascade = ([error] * n + [0.0] * (count - n) + [1 + 8 * ULP] for n in (wrong, cascade_wrong))
    return judge(standard, actual, cascade, [0.0] * count + [1.0], rule)


@pytest.mark.parametrize(
    ("standard", "rule", "wrong", "cascade_wrong", "count", "passes"),
    [
        ("established", "A", 3, 1, 99_999, True),
        ("established", "A", 3, 1, 100_000, False),
        ("established", "A", 2, 1, 100_000, True),
        ("established", "A'", 300, 99, 1000, True),
        ("established", "A'", 201, 100, 1000, False),
        ("established", "A'", 200, 100, 1000, True),
        ("precision-2.0", "A", 1, 0, 10, False),
        ("precision-2.0", "A", 4, 2, 10, True),
        ("precision-2.0", "A", 5, 2, 10, False),
        ("L1", "A", 2, 0, 10, True),
        ("L1", "A", 3, 0, 10, False),
    ],
)
def test_small_values_are_counted(standard, rule, wrong, cascade_wrong, count, passes):
    complaint = judge_small(standard, wrong, cascade_wrong, count, rule)
    assert complaint is None if passes else "small values" in complaint


def test_rule_a_fp32_has_the_fp32_limit_for_small_values():
    assert judge_small("established", 1, 0, 100_000, "A", error=5e-6) is None
    assert "small values" in judge_small("established", 1, 0, 100_000, "A-fp32", error=5e-6)


def test_rule_b_against_the_cascade_allows_five_bad_elements_in_a_thousand():
    def with_bad(count, value):
        return judge(
            "established", [value] * count + [1.0] * (1000 - count), [1.0] * 1000, [7.0] * 1000, "B-cascade"
        )

    assert with_bad(1000, 1 + 5 * ULP) is None
    assert with_bad(5, -1.0) is None
    assert with_bad(6, 1 + 6 * ULP).startswith(
        "6 of 1000 elements differ from the cascade by more than 0.005"
    )


def test_rule_b_against_the_reference_allows_no_bad_element():
    def with_one(value, truth):
        return judge(
            "established", [value] + [1.0] * 9999, [0.0] * 10_000, [truth] + [1.0] * 9999, "B-reference"
        )

    assert with_one(1025.0, 1024.4) is None
    assert with_one(1026.0, 1024.4).startswith("1 of 10000")
    assert with_one(0.0009, 0.0) is None
    assert with_one(0.0011, 0.0)
    assert with_one(65504.0, 1e6) is None


def test_precision_2_refuses_an_unusable_cascade():
    assert judge_errors("precision-2.0", [0] * 10, cascade_ulps=10) is None
    assert "relative errors reach 0.01" in judge_errors("precision-2.0", [0] * 10, cascade_ulps=11)
    truth = [0.0] * 8 + [1.0] * 2
    assert "80.0% of the values are small" in judge("precision-2.0", truth, [1e-4] * 8 + [1.0] * 2, truth)


def test_precision_2_ratios():
    actual, cascade, truth = torch.tensor([[1 + 3 * ULP, 1e-4], [1 + ULP, 0], [1, 0]])
    ratios = precision_2_ratios(actual=actual.half(), cascade=cascade.half(), truth=truth)
    assert [ratio.value for ratio in ratios] == pytest.approx([3, 3, 3, 10_000])


@pytest.mark.parametrize(
    ("dtype", "tolerance", "cap"),
    [(torch.float16, 2**-8, 0.1), (torch.bfloat16, 2**-5, 1.0), (torch.float32, 2**-10 + 2**-16, 0.01)],
)
def test_ecosystem(dtype, tolerance, cap):
    def with_errors(count, error):
        return judge(
            "ecosystem", [1 + error] * count + [1.0] * (100 - count), [nan] * 100, [1.0] * 100, dtype=dtype
        )

    assert with_errors(100, tolerance) is None
    assert with_errors(2, 1.3 * tolerance).startswith("98.00% of the elements")
    assert with_errors(1, 0.9 * cap) is None
    assert "above the cap" in with_errors(1, 1.1 * cap)


@pytest.mark.parametrize(("standard", "rule"), EVERY_RULE)
def test_non_finite_values_hide_nothing(standard, rule):
    ones = [1.0] * 1000
    right = [nan, inf, -inf, inf, *ones]
    assert judge(standard, right, right, [nan, inf, -inf, 1e6, *ones], rule) is None
    assert judge(standard, [], [], [], rule) is None
    assert judge(standard, [nan, *ones], [1.0, *ones], [1.0, *ones], rule)
    assert judge(standard, [1.0, *ones], [nan, *ones], [nan, *ones], rule)
    assert judge(standard, [-inf], [inf], [inf], rule)
    assert judge(standard, [nan], [nan], [1.0], rule)
    assert judge(standard, [50.0, 51.0], [nan, 50.0], [50.0, 50.0], rule)


@pytest.mark.parametrize("standard", STANDARDS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.int8, torch.float8_e4m3fn])
def test_copied_data_is_bit_identical(standard, dtype):
    truth = torch.tensor([[0.0, 1.0], [2.0, 3.0]]).to(dtype)
    changed = truth.clone()
    changed.view(torch.uint8)[1, 0] ^= 1
    verdicts = [
        objection(standard, actual=actual, cascade=changed, truth=truth, established_rule="A", copied=True)
        for actual in (truth, changed)
    ]
    assert verdicts == [None, "1 of 4 elements are not bit-identical to the golden"]
