"""The npu path, over the stand-in libraries and generated profiles. Times are those of npu_kernels.py."""

import pytest
from playwright.sync_api import expect

from mc2_harness.results.record import Status
from mc2_harness.results.store import load_run
from mc2_harness.scenes.performance.profiler_calls import find_calls
from mc2_harness.scenes.performance.profiler_csv import read_profile, read_rows
from tests.browser import DESKTOP, PHONE, chromium, draw_plots, first_screen, opened, unreadable_text
from tests.performance.sweeps import HERE, row, sweep
from tests.standin.machine import StandIn
from tests.tool import call

pytestmark = pytest.mark.slow

STEADY, SLOW_RANK = row("steady", 8), row("slow_rank", 24)


def on_stand_in(out, rows, *flags, profile="", **machine):
    # Without the task queue, the call log is in the order of the stream.
    env = StandIn(out / "npu", **machine).environment() | {"PROFILE": profile, "TASK_QUEUE_ENABLE": "0"}
    flags = ["--scene", "performance", "--kernels", HERE / "npu_kernels.py", "--time-budget", "100", *flags]
    return sweep(out, rows, *flags, env=env)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    rows = [STEADY, row("crashes", 32), row("noisy", 16), SLOW_RANK, row("unseen", 48), row("hungry", 56)]
    rows.append(row("late_host", 40))
    return out, on_stand_in(out, rows)[1]


@pytest.fixture(scope="module")
def run_on_910d(tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    on_stand_in(out, [STEADY, SLOW_RANK], chip="910D")
    return out


def test_times_are_the_slowest_ranks_device_tasks(run):
    timing = run[1]["steady"].timing
    assert (timing.fused.samples_us, timing.fused.rank_medians_us) == ([51] * 30, [50, 51])
    assert (timing.cascade.median_us, timing.communication_us, timing.compute_us) == pytest.approx(
        (70, 40, 30)
    )
    assert (timing.noisy, timing.slow_rank, timing.chip) == (False, None, "910B")


def test_a_noisy_case_is_sampled_until_it_settles(run):
    timing = run[1]["noisy"].timing
    assert len(timing.fused.samples_us) > 30
    assert (timing.noisy, timing.fused.uncertainty <= 0.03) == (False, True)


def test_a_slow_rank_is_named(run):
    found = {
        name: (each.timing.slow_rank, each.timing.slow_in) for name, each in run[1].items() if each.timing
    }
    assert found.pop("slow_rank") == (1, "cascade")
    # Its kernel is the shortest of all, because it waits for nobody.
    assert found.pop("late_host") == (1, "fused")
    assert set(found.values()) == {(None, None)}


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_page_of_two_chips(run, run_on_910d, tmp_path, capsys, viewport):
    path = tmp_path / "night.html"
    assert "npu 910D: 2 PASS" in call(capsys, "report", run[0], run_on_910d, "--html", path)[1]
    with chromium() as browser, opened(browser, path, viewport=viewport) as page:
        screen = first_screen(page)
        assert "Red: 2 failures" in screen and "3 with a slow rank" in screen
        assert "npu 910B : 5 PASS, 1 ERROR, 1 CRASH" in screen and "npu 910D : 2 PASS" in screen
        assert unreadable_text(page) == []
        page.click("nav >> text=Speed")
        expect(page.locator(".answer")).to_have_text(
            ["fused is faster from m=56", "fused is faster at every timed size, from m=8"]
        )
        assert len(draw_plots(page)) == 4 and unreadable_text(page) == []
        page.fill("#words", "late_host")
        expect(page.locator("tr.slow")).to_contain_text("1 (slow)")
        assert "m=40 k=256 n=64 · fp16" in page.inner_text(".shape") and unreadable_text(page) == []


def test_memory_is_the_peak_of_the_call(run):
    steady, hungry = (run[1][name].timing.fused.memory_mb for name in ("steady", "hungry"))
    assert hungry - steady == pytest.approx(64, abs=1)


def test_a_crash_or_a_call_without_tasks_costs_only_its_case(run):
    records = run[1]
    failures = {name: record.status for name, record in records.items() if record.status is not Status.PASS}
    assert failures == {"crashes": Status.CRASH, "unseen": Status.ERROR}
    assert records["crashes"].ranks == [1]
    assert "the profile is empty" in records["unseen"].message


def test_cases_share_captures_and_get_their_own_rows(run):
    out, _records = run
    noisy_rounds = len(list(out.glob("Profiling_Result_mc2_noisy/rank0_*")))
    assert len(list(out.glob("Profiling_Result_shared/rank0_*/*/*/kernel_details.csv"))) == noisy_rounds
    [fused] = out.glob("Profiling_Result_mc2_steady/rank1_*_ascend_pt/ASCEND_PROFILER_OUTPUT")
    [cascade] = out.glob("Profiling_Result_hccl_mm_steady/rank1_*_ascend_pt/ASCEND_PROFILER_OUTPUT")
    for name in ("kernel_details.csv", "op_summary_1.csv"):
        assert find_calls(read_profile(fused / name).tasks).total_us.tolist() == pytest.approx([51] * 30)
        assert find_calls(read_profile(cascade / name).tasks).total_us.tolist() == pytest.approx([70] * 30)
    assert [len(read_rows(folder / "memory_record.csv")) for folder in (fused, cascade)] == [30, 0]


def test_a_regression_counts_only_if_it_repeats(run, tmp_path):
    done, records = on_stand_in(tmp_path, [STEADY, SLOW_RANK], "--baseline", run[0], profile="slower")
    steady, fluke = (records[name].timing.change for name in ("steady", "slow_rank"))
    assert (steady.verdict, steady.ratio) == ("slower", pytest.approx(1.3))
    assert (fluke.verdict, fluke.note) == ("unchanged", "measured again, after +30.0% the first time")
    assert {record.status for record in records.values()} == {Status.PASS}
    assert done.status == load_run(tmp_path).info.exit_status == 1
    assert "regression: aclnnMatmulAllReduce  case 1  steady  slower (+30.0%)" in done.stdout


def test_a_missing_or_empty_profile_is_an_error(tmp_path):
    done, records = on_stand_in(
        tmp_path, [row("missing", 8), row("empty", 8, world_size=1)], profile="broken"
    )
    assert done.status == 1
    for name, record in records.items():
        assert (record.status, record.timing) == (Status.ERROR, None)
        assert f"is {name}" in record.message
    assert not list(tmp_path.glob("*_performance_result.csv"))
