from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from mc2_harness.cli.main import main
from mc2_harness.engine.config import RunConfig
from mc2_harness.errors import InputError
from mc2_harness.results.record import Status
from mc2_harness.results.store import load_run
from mc2_harness.results.timing import Change
from mc2_harness.scenes.performance.gate import read_baseline, report_regressions
from mc2_harness.scenes.performance.leader import PerformanceSweep
from mc2_harness.scenes.table import SCENES
from tests.performance.samples import record, timing
from tests.results.samples import info, stored_run, writer

pytestmark = pytest.mark.slow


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
        ([run(100)] * 2, "cannot be its own baseline"),
        ([run(100), "missing"], "no run 'missing'"),
        ([run(100), run(100), "--smallest-effect", "nan"], "expected a positive percentage"),
    ]:
        assert main(["compare", *arguments]) == 2
        assert reason in capsys.readouterr().err


def test_an_unusable_baseline_is_refused_before_anything_runs(run, tmp_path):
    def read(folder, device="npu", world_size=2):
        return read_baseline(folder, tmp_path, info(id="new", device=device, world_size=world_size))

    assert len(read(run(100)).records) == 1
    with pytest.raises(InputError, match="no valid timing"):
        read(run(None))
    with pytest.raises(InputError, match="device is npu"):
        read(run(100), device="cpu")
    with pytest.raises(InputError, match="world size is 2"):
        read(run(100), world_size=4)


def test_the_latest_baseline_is_the_newest_other_run_with_results(run, tmp_path):
    earlier = run(100)
    with writer(tmp_path), writer(tmp_path) as current:
        assert str(read_baseline("latest", tmp_path, current.info).folder) == earlier
        with pytest.raises(InputError, match="is this run itself"):
            read_baseline(current.info.id, tmp_path, current.info)


def test_a_sweep_refuses_another_chip_as_its_baseline(run, tmp_path):
    config = RunConfig(SCENES["performance"], baseline=run(100, chip="910B"), out=tmp_path)
    sweep = PerformanceSweep(
        None, SimpleNamespace(info=info(id="new", chip="910D")), config, None, None, None
    )
    with pytest.raises(InputError, match="chip"):
        next(sweep.results(None, []))


def test_a_run_that_hung_or_stopped_early_does_not_pass(run, tmp_path, capsys):
    before = run(100, 100)
    with writer(tmp_path) as current:
        current.append(load_run(before).records[0])
        assert main(["compare", before, str(current.folder)]) == 2
        assert "has not finished" in capsys.readouterr().err
        current.append(record(None, 2, status=Status.TIMEOUT))
        current.finish(1)
    assert main(["compare", before, str(current.folder)]) == 1


@pytest.mark.parametrize(
    ("verdicts", "with_baseline", "without"),
    [
        (["unchanged", "not compared"], 0, 0),
        (["not compared"], 2, 0),
        ([None], 2, 0),
        (["slower", None], 1, 1),
    ],
)
def test_the_gate_passes_only_what_it_has_compared(tmp_path, verdicts, with_baseline, without):
    rng = np.random.default_rng(0)
    timings = [timing(rng, change=verdict and Change(verdict=verdict)) for verdict in verdicts]
    run = stored_run(tmp_path, [record(each, number) for number, each in enumerate(timings)])
    assert (report_regressions(run, True, Mock()), report_regressions(run, False, Mock())) == (
        with_baseline,
        without,
    )
