import numpy as np
import pytest

from mc2_harness.cli.main import main
from tests.performance.samples import record, timing
from tests.results.samples import stored_run


@pytest.fixture
def run(tmp_path):
    rng = np.random.default_rng(0)

    def store(*fused_us, **info):
        timings = [us and timing(rng, us, noise=0.01) for us in fused_us]
        records = [record(each, number) for number, each in enumerate(timings, 1)]
        return str(stored_run(tmp_path, records, **info).folder)

    return store


def test_a_regression_gives_exit_status_1(run, capsys, tmp_path):
    before, after = run(100, 100, 100), run(100, 130, 70, 100)
    assert main(["compare", before, after]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert "case2  slower (+29.6%)" in lines[1]
    assert lines[3].endswith("not compared: the baseline has no such case")
    assert lines[4] == "1 unchanged, 1 slower, 1 faster, 1 not compared"
    assert main(["compare", before, "latest", "--out", str(tmp_path), "--smallest-effect", "40"]) == 0
    assert (tmp_path / "aclnnMatmulAllReduce_performance_result.csv").read_text().count("\n") == 8


def test_refusals(run, capsys):
    for arguments, reason in [
        ([run(100), run(100, world_size=8)], "world size is 2, but this run's is 8"),
        ([run(100, chip="910B"), run(100, chip="910C")], "chip is 910B"),
        ([run(100), run(None)], "nothing to compare"),
        ([run(100), "missing"], "no run 'missing'"),
        ([run(100), run(100), "--smallest-effect", "nan"], "expected a positive percentage"),
    ]:
        assert main(["compare", *arguments]) == 2
        assert reason in capsys.readouterr().err
