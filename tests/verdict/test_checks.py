import math

import pytest
import torch

from mc2_harness.golden import noise
from mc2_harness.golden.noise import Noise
from mc2_harness.golden.values import Value
from mc2_harness.golden.views import Projection, Sample
from mc2_harness.results.wording import name_numbers
from mc2_harness.tensors.formats import BF16, FP16, INT4
from mc2_harness.verdict import checks
from mc2_harness.verdict.screen import suspect_columns

INF, NAN = math.inf, math.nan


def sum_of(*terms):
    """The truth of one fp16 element that is summed over ranks."""
    exact = noise.start(Value(torch.tensor(terms, dtype=torch.float64)[:, None], FP16), torch.zeros(1))
    return noise.summed(noise.rounded(exact, FP16))


def with_unit_noise(data, lossy=False):
    ones = torch.ones_like(data)
    return Value(data, FP16, layers=Noise(ones, ones / 4, data.clamp(min=0), data.clamp(max=0)), lossy=lossy)


def compare(actual, truth, cascade=None, saturates=False):
    return checks.compare_within_noise(actual.double(), truth, cascade, saturates, on_the_whole=True)


def test_a_noise_unit_allows_for_the_largest_partial_sum():
    unit = Noise(*sum_of(3, 4, -5).layers).variance.sqrt()
    assert float(unit) == pytest.approx(2**-11 / math.sqrt(3) * math.sqrt(9 + 16 + 25 + 2 * 7**2))


@pytest.mark.parametrize(
    ("error", "cascade_error", "fails"), [(5.9, 0, False), (6.1, 0, True), (9.9, 5, False), (10.1, 5, True)]
)
def test_an_element_may_be_six_units_off_or_twice_the_cascade(error, cascade_error, fails):
    truth = with_unit_noise(torch.zeros(4, dtype=torch.float64))
    one = torch.tensor([0.0, 0, 1, 0])
    assert compare(error * one, truth, cascade_error * one.flip(0)).failed == fails


@pytest.mark.parametrize("cascade_error", [21, NAN, INF])
def test_a_wild_cascade_is_no_licence(cascade_error):
    truth = with_unit_noise(torch.zeros(1, dtype=torch.float64))
    wild = torch.tensor([float(cascade_error)])
    assert compare(wild, truth, wild).cascade_objection


@pytest.mark.parametrize(
    ("terms", "allowed"),
    [
        ((1, 2), []),
        ((40000, 40000, -30000), [INF]),
        ((-40000, -40000, 30000), [-INF]),
        ((40000, 40000, -40000, -40000), [INF, -INF, NAN]),
        ((INF, 1), [INF]),
        ((INF, -INF), [NAN]),
        ((NAN, 1), [NAN]),
    ],
)
def test_non_finite_results_pass_only_where_some_order_gives_them(terms, allowed):
    truth = sum_of(*terms)
    passing = [value for value in (INF, -INF, NAN) if not compare(torch.tensor([value]), truth).failed]
    assert str(passing) == str(allowed)


def test_a_finite_result_cannot_hide_an_infinity():
    assert compare(torch.tensor([65504.0]), sum_of(INF, 1)).failed


def test_saturation_passes_only_on_a_device_that_saturates():
    truth, saturated = sum_of(40000, 40000), torch.tensor([65504.0])
    assert compare(saturated, truth).failed
    assert not compare(saturated, truth, saturates=True).failed
    assert compare(torch.tensor([100.0]), truth, saturates=True).failed


@pytest.mark.parametrize(
    ("distinct", "error", "fails"), [(300, 0.9, False), (300, 1.1, True), (200, 1.1, False)]
)
def test_rms_error_may_be_twice_the_typical(distinct, error, fails):
    data = torch.arange(600, dtype=torch.float64) % distinct
    assert compare(data + error, with_unit_noise(data)).failed == fails


@pytest.mark.parametrize(("factor", "fails"), [(1, False), (1.05, True)])
def test_a_slope_shows_under_coarse_noise(factor, fails):
    stream = torch.Generator().manual_seed(1)
    data, error, cascade_error = torch.randn(3, 4000, dtype=torch.float64, generator=stream)
    truth = with_unit_noise(8 * data, lossy=True)
    assert compare(8 * factor * data + error / 2, truth, 8 * data + cascade_error / 2).failed == fails


@pytest.mark.parametrize(
    ("rows", "lean", "cascade_leans", "fails"),
    [(40, 0, False, False), (40, 0.4, False, True), (40, 0.4, True, False), (1, 0.4, False, False)],
)
def test_errors_of_many_rows_may_not_lean_unless_the_cascades_do(rows, lean, cascade_leans, fails):
    stream = torch.Generator().manual_seed(1)
    data, error = torch.randn(2, rows, 4000 // rows, dtype=torch.float64, generator=stream)
    truth = with_unit_noise(1000 * data)
    actual = truth.data + error / 2 - lean * data.sign()
    assert compare(actual, truth, actual if cascade_leans else truth.data).failed == fails


def test_copies_are_compared_as_bits():
    truth = Value(torch.tensor([[0.0, NAN, 1]], dtype=torch.bfloat16), BF16)
    assert not checks.compare_bits(truth.data.clone(), truth, None).failed
    negative_zero = truth.data.clone().index_fill_(1, torch.tensor(0), -0.0)
    assert checks.compare_bits(negative_zero, truth, None).wrong.tolist() == [[True, False, False]]
    assert checks.compare_bits(truth.data, truth, negative_zero).cascade_objection


def test_shape_and_dtype_are_those_of_the_stored_form():
    truth = Value(torch.zeros(2, 6, dtype=torch.int8), INT4)
    assert checks.malformation("y", torch.zeros(2, 3, dtype=torch.int8), truth) is None
    assert checks.malformation("y", truth.data, truth) == "y has shape [2, 6], expected [2, 3]"
    assert checks.malformation("y", torch.zeros(2, 3), truth) == "y is float32, expected int8"
    assert checks.malformation("y", None, truth) == "y is not a tensor"


@pytest.mark.parametrize("wrong_value", [1.1, NAN, INF])
def test_the_screen_finds_one_element_outside_the_sample(wrong_value):
    cascade, sample = torch.ones(700, 900, dtype=torch.bfloat16), Sample(16)
    truth = noise.rounded(noise.start(Value(sample(cascade), BF16), torch.zeros(1)), BF16)
    actual = cascade.clone()
    actual[5, 100:200] += 2**-7  # one step of the format
    assert suspect_columns(actual, Value(cascade, BF16), truth, sample) == []
    actual[699, 431] = wrong_value
    assert 431 not in sample.columns(900)
    assert suspect_columns(actual, Value(cascade, BF16), truth, sample) == [431]


def test_a_projection_does_not_depend_on_the_strides():
    matrix = torch.randint(-9, 9, (600, 700), generator=torch.Generator().manual_seed(2)).half()
    assert torch.equal(Projection()(matrix), Projection()(matrix.T.contiguous().T))


def test_numbers_are_named_in_runs():
    assert name_numbers("row", [3]) == "row 3"
    assert name_numbers("row", [7, 0, 1, 2]) == "rows 0-2, 7"
    assert name_numbers("row", range(0, 40, 2)) == "rows 0, 2, 4, 6, 8, 10, ... (20 in all)"
