import json
import os
import signal
from collections import Counter

import psutil
import pytest

from tests.launch.launches import wait_for
from tests.sweeps.books import ALL_REDUCE, KERNELS, book, case, deed, plain_cases
from tests.tool import launch, start, statuses

pytestmark = pytest.mark.slow

FLAGS = ("--xlsx", f"{ALL_REDUCE}.xlsx", "--world_size", 2, "--kernels", KERNELS)
RESULT = f"{ALL_REDUCE}_result.csv"


def attempts(run):
    lines = (run.run.folder / "results.jsonl").read_text().splitlines()
    return Counter(json.loads(line)["case_name"] for line in lines)


def assert_each_ran_once(run, rows):
    names = [row["case_name"] for row in rows]
    assert run.status == 0 and attempts(run) == Counter(names)
    assert sorted(run.csv(RESULT)) == sorted([name, rank, "PASS"] for name in names for rank in "01")


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
@pytest.mark.slow
def test_a_signal_leaves_no_worker_and_loses_no_case(tmp_path, number):
    rows = [*plain_cases(2), deed("wait_for_gate"), case("last")]
    book(tmp_path, rows)
    first = start(tmp_path, *FLAGS)
    wait_for((tmp_path / "waiting").exists, 120)
    children = psutil.Process(first.process.pid).children(recursive=True)
    os.kill(first.process.pid, number)
    assert first.wait().status == (-number if number == signal.SIGKILL else 130)
    wait_for(lambda: all(map(is_gone, children)))
    assert list(first.records) == ["plain_1", "plain_2"]
    assert first.run.info.exit_status == (None if number == signal.SIGKILL else 130)
    (tmp_path / "gate").touch()
    assert_each_ran_once(launch(tmp_path, *FLAGS, "--resume"), rows)


@pytest.mark.slow
def test_kills_in_full_flight_end_with_each_case_once(tmp_path):
    book(tmp_path, rows := plain_cases(40))
    result = tmp_path / RESULT
    for size in (0, 300, 700):
        run = start(tmp_path, *FLAGS, "--resume")
        wait_for(lambda: result.exists() and result.stat().st_size > size, 120)  # noqa: B023
        run.process.kill()
        run.wait()
    assert_each_ran_once(launch(tmp_path, *FLAGS, "--resume"), rows)


def test_resuming_follows_the_workbook(tmp_path):
    book(tmp_path, [deed("steadily_wrong", "deleted"), case("moved"), case("edited"), deed("random")])
    assert launch(tmp_path, *FLAGS).status == 1

    book(tmp_path, [case("moved"), case("edited", m=16), deed("random"), case("new")])
    run = launch(tmp_path, *FLAGS, "--resume")
    assert attempts(run) == {"moved": 1, "edited": 2, "random": 1, "new": 1}
    assert [record.case_number for record in run.records.values()] == [1, 2, 3, 4]
    assert "--cases 3 " in run.records["random"].repro
    assert '"deleted"' in (run.run.folder / "withdrawn.jsonl").read_text()
    assert "3 PASS, 1 FAIL" in run.stdout and run.status == 1

    run = launch(tmp_path, *FLAGS, "--resume", "failed")
    assert attempts(run) == {"moved": 1, "edited": 2, "random": 2, "new": 1}

    book(tmp_path, [case("moved"), case("edited", m=16)])
    run = launch(tmp_path, *FLAGS, "--resume")
    assert (statuses(run.records), run.status) == ({"moved": "PASS", "edited": "PASS"}, 0)


def test_a_row_that_asks_for_more_ranks_does_not_repeat_the_others(tmp_path):
    for ranks in (2, 3):
        book(tmp_path, [case("fixed", world_size=2), case("edited", world_size=ranks), case("all_ranks")])
        run = launch(tmp_path, *FLAGS[:2], "--resume")
    assert attempts(run) == {"fixed": 1, "edited": 2, "all_ranks": 2}


def test_two_runs_in_one_folder_do_not_disturb_each_other(tmp_path):
    book(tmp_path, rows := [*plain_cases(5), deed("wait_for_gate")])
    first = start(tmp_path, *FLAGS)
    wait_for((tmp_path / "waiting").exists, 120)
    (tmp_path / "waiting").unlink()
    refused = launch(tmp_path, *FLAGS, "--resume")
    assert refused.status == 2 and "is locked because it is still running" in refused.stderr
    second = start(tmp_path, *FLAGS)
    wait_for((tmp_path / "waiting").exists, 120)
    (tmp_path / "gate").touch()
    assert (first.wait().status, second.wait().status) == (0, 0)
    assert Counter(map(tuple, first.csv(RESULT))) == {
        (row["case_name"], rank, "PASS"): 2 for row in rows for rank in "01"
    }
