"""torchrun, and what is left when either launcher is ended."""

import os
import signal

import pytest

from tests.launch.launches import Launch, step, torchrun, totals, wait_for

pytestmark = pytest.mark.slow

HANG = {"steps": [step("hang", 2, timeout=600, before="hang with a child", ranks=[1])]}


def test_torchrun_survives_faults_and_lets_the_leader_explain_a_failure(tmp_path):
    steps = [
        step("hang", 2, timeout=1, before="hang", ranks=[1]),
        step("segfault", 2, before="segfault", ranks=[0]),
        step("fewer", 1),
        step("all", 2),
        step("too many", 3),
    ]
    with Launch(tmp_path, {"steps": steps}, torchrun(2, "--standalone")) as launch:
        lines = launch.wait()
        wait_for(lambda: not launch.survivors())
    assert [(line["kind"], line["culprits"]) for line in lines["hang"] + lines["segfault"]] == [
        ("timeout", [1]),
        ("crash", [0]),
    ]
    assert totals(lines["fewer"][0]) == [1]
    assert lines["fewer"][0]["worker_infos"] == [[0, 0, "lo", len(os.sched_getaffinity(0))]]
    assert totals(lines["all"][0]) == [3, 3]
    assert [line["message"] for line in lines["error"]] == ["cannot run 3 ranks: this launch has 2"]
    assert launch.status == 1


@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        ((), signal.SIGINT),
        ((), signal.SIGTERM),
        ((), signal.SIGKILL),
        (torchrun(2, "--standalone"), signal.SIGTERM),
        (torchrun(2, "--standalone"), signal.SIGKILL),
    ],
    ids=["python-ctrl-c", "python-term", "python-kill", "torchrun-term", "torchrun-kill"],
)
def test_nothing_outlives_the_launcher(tmp_path, launcher, number):
    with Launch(tmp_path, {**HANG, "unwind_seconds": 0.3}, launcher) as launch:
        launch.wait_for_hang(1)
        assert "sleep" in [process.name() for process in launch.survivors()]
        os.killpg(launch.process.pid, number)
        lines = launch.wait()
        wait_for(lambda: not launch.survivors())
    assert not lines
    assert (tmp_path / "unwound").exists() == (number != signal.SIGKILL)
    if not launcher:
        assert (launch.status, launch.stderr) == (-number if number == signal.SIGKILL else 130, "")
