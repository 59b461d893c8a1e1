import pytest

from mc2_harness.results.store import load_run
from op_class.registry import operators
from tests.operators.optional_parts import has_matmul
from tests.tool import ROOT, launch

pytestmark = pytest.mark.slow


def test_every_operator_is_timed(tmp_path):
    workbooks = {path.stem: path for path in sorted(ROOT.glob("*excel/*.xlsx"))}
    flags = ["--cases", "1", "--scene", "one_hccl", "--time-budget", "0.01", "--world_size", "4"]
    assert launch(tmp_path, "--xlsx", *workbooks.values(), *flags).status == 0
    timings = {record.op: record.timing for record in load_run(tmp_path).records}
    assert timings.keys() == operators().keys()
    for op, timing in timings.items():
        assert timing.valid and timing.fused.bus_gb_per_s and timing.fused.memory_mb, op
        assert bool(timing.fused.tflops) == has_matmul(op), op

    # One fp16 row of K=1024 from each of 4 ranks, times 512 columns.
    gathered = timings["aclnnAllGatherMatmul"].fused
    assert gathered.tflops * gathered.median_us * 1e6 == pytest.approx(2 * 4 * 1024 * 512)
    assert gathered.bus_gb_per_s * gathered.median_us * 1e3 == pytest.approx(3 * 1024 * 2)
