import csv
import json

import pytest

from mc2_harness.cli.main import main
from mc2_harness.results.record import Status
from tests.performance import cpu_kernels, shaped_kernels
from tests.performance.sweeps import HERE, OP, K, N, row, sweep
from tests.tool import launch

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    (out / "Profiling_Result_mc2_plain").mkdir()
    (out / "Profiling_Result_mc2_plain" / "earlier").touch()
    rows = [
        row("plain", 8),
        row("hangs", cpu_kernels.HANGS_LATER),
        row("../hungry", cpu_kernels.HUNGRY),
        row("wrong", cpu_kernels.WRONG),
    ]
    flags = ["--scene", "one_hccl", "--kernels", HERE / "cpu_kernels.py", "--time-budget", "0.2"]
    return out, *sweep(out, rows, *flags, "--timeout", "5")


def test_a_case_gets_its_verdict_and_its_figures(run):
    _, done, records = run
    timing = records["plain"].timing
    assert (records["plain"].status, timing.valid) == (Status.PASS, True)
    assert len(timing.fused.samples_us) == len(timing.cascade.samples_us) >= 6
    assert timing.fused.tflops * timing.fused.median_us * 1e6 == pytest.approx(2 * 8 * K * N)
    assert timing.cascade.bus_gb_per_s * timing.cascade.median_us * 1e3 == pytest.approx(8 * N * 2)
    assert min(timing.communication_us, timing.compute_us) > 0
    assert timing.communication_us + timing.compute_us == pytest.approx(timing.cascade.median_us)
    assert f"speed-up {timing.speed_up:.2f}" in done.stdout


def test_memory_is_the_peak_of_the_call(run):
    plain, hungry = (run[2][name].timing for name in ("plain", "../hungry"))
    assert hungry.fused.memory_mb - plain.fused.memory_mb == pytest.approx(64, abs=0.1)
    assert 0 < hungry.cascade.memory_mb < 1


def test_a_wrong_result_fails_and_its_timing_is_not_valid(run):
    out, done, records = run
    assert (done.status, records["wrong"].status, records["wrong"].timing.valid) == (
        1,
        Status.FAIL,
        False,
    )
    with (out / f"{OP}_performance_result.csv").open() as lines:
        rows = {cells["case_name"]: cells for cells in csv.DictReader(lines)}
    assert (list(rows), rows["wrong"]["result"]) == (["plain", "../hungry", "wrong"], "INVALID")
    assert rows["plain"]["input_tensor_shape"] == f"[[8, {K}], [{K}, {N}]]"
    assert float(rows["plain"]["mc2_prof"]) == records["plain"].timing.fused.median_us


def test_a_hang_while_timing_costs_its_case(run):
    hung = run[2]["hangs"]
    assert (hung.status, hung.ranks, hung.timing) == (Status.TIMEOUT, [1], None)
    assert hung.message.startswith("while timing")


def test_each_rank_leaves_a_trace_beside_the_earlier_ones(run):
    out = run[0]
    assert (out / "Profiling_Result_mc2_plain" / "earlier").exists()
    assert len(list(out.glob("Profiling_Result_mc2_hungry~*/*.json"))) == 2
    for contender in ("mc2", "hccl_mm"):
        [trace] = out.glob(f"Profiling_Result_{contender}_plain/rank1_*.json")
        assert {"aten::mm", "gloo:all_reduce"} <= {
            e["name"] for e in json.loads(trace.read_text())["traceEvents"]
        }


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--baseline", "latest"], "--baseline would do nothing in the scene npu"),
        (["--scene", "performance", "--smallest-effect", "3"], "needs --baseline"),
        (["--scene", "performance", "--time-budget", "0"], "positive number of seconds"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(flags, reason, capsys):
    assert main(["--xlsx", "any.xlsx", *flags]) == 2
    assert reason in capsys.readouterr().err


def test_a_range_gives_a_curve_and_a_sleeping_rank_is_named(tmp_path):
    """The built-in differences are so large that the machine's load cannot hide them."""
    sets = [
        "--set",
        "m=64..128",
        f"n={shaped_kernels.CROSSES}",
        "--set",
        "m=100",
        f"n={shaped_kernels.SLEEPS}",
    ]
    flags = ["--scene", "performance", "--kernels", shaped_kernels.__file__, "--time-budget", "0.5"]
    done = launch(tmp_path, "--op", OP, *sets, *flags, "--world_size", 2)
    assert "curve over m: aclnnMatmulAllReduce  k=300 n=64 fp16, 2 ranks" in done.stdout
    assert "fused is faster from m=128" in done.stdout and "of the limit: perfect overlap" in done.stdout
    assert "rank 1 is steadily slower than the others in the fused call" in done.stdout
    assert "slow rank: rank 1, in 1 of 3 timed case(s)" in done.stdout
    assert [each.timing.slow_rank for each in done.run.records] == [None, None, 1]
    assert done.run.info.working_folder == str(tmp_path)
