import numpy as np
import pytest

from mc2_harness.errors import InputError
from mc2_harness.results.record import Status
from mc2_harness.results.regression import compare_runs
from tests.performance.samples import record, steady_timing, timing

pytestmark = pytest.mark.slow


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def change(before, after, **options):
    (only,) = compare_runs([before], [after], **options).values()
    return only


def verdicts(rng, fused_us, repeats=100):
    return [change(record(timing(rng)), record(timing(rng, fused_us))).verdict for _ in range(repeats)]


def test_an_unchanged_kernel_raises_no_alarm(rng):
    assert set(verdicts(rng, 100)) == {"unchanged"}


def test_a_fifth_more_or_less_is_seen(rng):
    assert verdicts(rng, 120).count("slower") >= 98
    assert verdicts(rng, 80).count("faster") >= 98


def test_a_sure_change_below_the_smallest_effect_is_no_change(rng):
    before, after = (record(timing(rng, us, noise=0.001)) for us in (100, 104))
    assert change(before, after).verdict == "unchanged"
    assert change(before, after, smallest_effect=0.02).verdict == "slower"
    assert change(before, after).ratio == pytest.approx(1.04, abs=0.002)


def test_many_cases_at_the_smallest_effect_raise_no_alarm(rng):
    """Uncorrected, one case in twenty would."""
    before = [record(timing(rng), number) for number in range(200)]
    after = [record(timing(rng, 105 if number else 140), number) for number in range(200)]
    changes = compare_runs(before, after)
    assert [key[2] for key, found in changes.items() if found.verdict == "slower"] == [0]


@pytest.mark.parametrize(
    ("fused_us", "cascade_us", "verdict", "note"),
    [
        (130, 195, "unchanged", "both are slower"),
        (170, 195, "slower", "but the fused kernel slowed down more"),
        (70, 105, "unchanged", "the cascade changed too"),
        (100, 105, "unchanged", "the cascade changed too"),
        (100, 300, "unchanged", "the cascade changed too"),
        (120, 75, "slower", "the cascade changed too"),
    ],
)
def test_the_cascade_is_the_control(rng, fused_us, cascade_us, verdict, note):
    found = change(record(timing(rng)), record(timing(rng, fused_us, cascade_us)))
    assert found.verdict == verdict
    assert note in found.note


def test_a_gross_slowdown_needs_few_samples_even_in_a_large_run():
    def run(fused_us):
        return [record(steady_timing(fused_us, 150))]

    before, gross, slight = run(100), run(2000), run(130)
    for [each] in (before, gross, slight):
        del each.timing.fused.samples_us[6:]
    verdicts = [
        each.verdict
        for after in (gross, slight)
        for each in compare_runs(before, after, cases=10_000).values()
    ]
    assert verdicts == ["slower", "not compared"]


def test_too_few_samples_say_so(rng):
    found = change(record(timing(rng, samples=2)), record(timing(rng, 200, samples=2)))
    assert found.verdict == "not compared"
    assert "too few samples" in found.note


def test_a_change_within_the_noise_says_so(rng):
    found = change(
        record(timing(rng, noise=0.5, samples=10)), record(timing(rng, 120, noise=0.5, samples=10))
    )
    assert found.verdict == "unchanged"
    assert "within the noise" in found.note


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"device": "npu"}, "device is cpu, .* is npu"), ({"world_size": 8}, "world size is 2, .* is 8")],
)
def test_unlike_runs_are_refused(rng, fields, reason):
    with pytest.raises(InputError, match=reason):
        change(record(timing(rng)), record(timing(rng), **fields))


def test_unlike_chips_are_refused(rng):
    with pytest.raises(InputError, match=r"chip is 910B, .* is 910D"):
        change(record(timing(rng, chip="910B")), record(timing(rng, chip="910D")))


def test_what_cannot_be_compared_says_why(rng):
    good, wrong = record(timing(rng)), record(timing(rng, 10, valid=False), status=Status.FAIL)
    for before, after, reason in [
        (good, record(timing(rng, 200), fingerprint="other"), "edited"),
        (good, record(timing(rng), number=2), "no such case"),
        (wrong, good, "in the baseline (FAIL)"),
        (good, wrong, "in this run (FAIL)"),
        (good, record(None, status=Status.CRASH), "in this run (CRASH)"),
    ]:
        assert change(before, after).verdict == "not compared"
        assert reason in change(before, after).note


def test_cases_match_across_moved_rows_shared_names_and_attempts(rng):
    before = [
        record(timing(rng, us), number, case_name="twin", fingerprint=str(number))
        for number, us in [(1, 100), (2, 500)]
    ]
    after = [
        record(timing(rng, us), number, case_name="twin", workbook="copy.xlsx", fingerprint=str(number - 7))
        for number, us in [(8, 900), (9, 700), (8, 100)]
    ]
    assert [found.verdict for found in compare_runs(before, after).values()] == ["unchanged", "slower"]
