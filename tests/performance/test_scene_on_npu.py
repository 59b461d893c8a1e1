"""The npu path, over the stand-in libraries and generated profiles. Times are those of npu_kernels.py."""

import pytest

from mc2_harness.results.record import Status
from mc2_harness.results.store import load_run
from mc2_harness.scenes.performance.profiler_calls import find_calls
from mc2_harness.scenes.performance.profiler_csv import read_profile, read_rows
from tests.performance.sweeps import HERE, row, sweep
from tests.standin.machine import StandIn

pytestmark = pytest.mark.slow

STEADY, SLOW_RANK = row("steady", 8), row("slow_rank", 24)


def on_stand_in(out, rows, *flags, profile=""):
    # Without the task queue, the call log is in the order of the stream.
    env = StandIn(out / "npu").environment() | {"PROFILE": profile, "TASK_QUEUE_ENABLE": "0"}
    flags = ["--scene", "performance", "--kernels", HERE / "npu_kernels.py", "--time-budget", "100", *flags]
    return sweep(out, rows, *flags, env=env)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    rows = [STEADY, row("crashes", 32), row("noisy", 16), SLOW_RANK, row("unseen", 48), row("hungry", 56)]
    return out, on_stand_in(out, rows)[1]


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
    assert run[1]["slow_rank"].timing.slow_rank == 1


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
