"""One launch under plain python, on real ranks, with every kind of fault in it."""

import math
import os

import pytest

from tests.launch.launches import Launch, pids, step, totals, wait_for

pytestmark = pytest.mark.slow

SILENT = "hang holding the interpreter"
BROKEN = "an extra or missing collective broke the communicator"
# name: (task, kind, culprits, message)
FAULTS = {
    "hang": ({"before": "hang"}, "timeout", [2], "rank 2 did not finish within 1 s in phase 'before'"),
    "late hang": ({"after": "hang"}, "timeout", [2], "rank 2 did not finish within 1 s in phase 'after'"),
    "silent": ({"before": SILENT}, "timeout", [2], "rank 2 did not finish within 1 s in phase 'before'"),
    "most hang": (
        {"before": "hang", "ranks": [0, 1, 3]},
        "timeout",
        [0, 1, 3],
        "ranks 0-1, 3 did not finish within 1 s in phase 'before'",
    ),
    "segfault": ({"before": "segfault"}, "crash", [2], "rank 2 died of SIGSEGV in phase 'before'"),
    "kill": (
        {"before": "kill"},
        "crash",
        [2],
        "rank 2 died of SIGKILL in phase 'before', perhaps because the server ran out of memory",
    ),
    "exit": ({"before": "exit"}, "crash", [2], "rank 2 exited with status 7 in phase 'before'"),
    "raise": ({"before": "raise"}, "error", [2], "rank 2 raised ValueError in phase 'before': bad value"),
    "lone refusal": ({"before": "refuse"}, "error", [2], "rank 2 raised Refusal in phase 'before': no"),
    "all raise": (
        {"before": "raise", "ranks": [0, 1, 2, 3]},
        "error",
        [0, 1, 2, 3],
        "ranks 0-3 raised ValueError in phase 'before': bad value",
    ),
    "extra": (
        {"after": "extra collective"},
        "error",
        [2],
        f"{BROKEN}: rank 2 began 2 and ranks 0-1, 3 began 1",
    ),
    "missing": ({"absent": [2]}, "error", [2], f"{BROKEN}: rank 2 began 0 and ranks 0-1, 3 began 1"),
}


def failing_start(name, deed):
    return {**step(name, 2), "setup": {"start": deed, "ranks": [1]}, "survive": True}


def steps():
    yield failing_start("first start, with no memory", "memory not free")
    yield failing_start("first start, on a taken card", "card not free")
    yield {"name": "sound", "size": 8, "tasks": [{"echo": math.nan}, {"echo": "二"}]}
    yield step("same workers", 8)
    for name, (task, kind, *_) in FAULTS.items():
        yield step(name, 4, timeout=1 if kind == "timeout" else 600, **{"ranks": [2], **task})
        yield step(f"after {name}", 4)
    yield step("all refuse", 4, before="refuse", ranks=[0, 1, 2, 3])
    yield step("exchange", 4, before="exchange", ranks=[0, 1])
    yield step("large", 4, bytes=3_000_000)
    yield step("print", 4, before="print", after="flood", ranks=[1])
    yield step("compile", 4, timeout=1, before="compile", ranks=[1])
    yield step("doomed", 4, after="die after the task", ranks=[1])
    yield {**step("after an idle death", 4), "sleep": 1}
    yield failing_start("restart on a taken port", "port not free")
    yield failing_start("rejected start", "reject")
    yield failing_start("crashed start", "segfault")
    yield failing_start("coded start", "port clash")
    yield {**step("talkative start", 2), "setup": {"start": "print", "ranks": [1]}}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    plan = {"steps": list(steps()), "status": 1}
    with Launch(tmp_path_factory.mktemp("launch"), plan, MC2_RELEASE_TIMEOUT="4") as launch:
        launch.lines = launch.wait()
        yield launch


@pytest.fixture
def first(launch):
    return {name: lines[0] for name, lines in launch.lines.items()}


def test_tasks_run_in_order_on_every_rank(launch):
    one, two = launch.lines["sound"]
    assert (one["kind"], one["culprits"], totals(one)) == ("done", [], [36] * 8)
    assert math.isnan(one["results"][7]["echo"])
    assert one["results"][7]["upcoming"] == {"echo": "二"}
    assert two["results"][7] == {"total": 36, "upcoming": None, "echo": "二"}


def test_ranks_share_the_cores_and_greet_the_leader(first):
    threads = max(1, len(os.sched_getaffinity(0)) // 8)
    assert first["sound"]["worker_infos"] == [[rank, rank, "lo", threads] for rank in range(8)]


def test_workers_stay_up_until_the_size_changes_and_then_exit_in_good_order(launch, first):
    assert pids(first["same workers"]) == pids(first["sound"])
    assert all((launch.folder / f"exited-{pid}").exists() for pid in pids(first["sound"]))


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_names_its_culprit_and_costs_one_task(first, name):
    failed, following = first[name], first[f"after {name}"]
    assert (failed["kind"], failed["culprits"], failed["message"]) == FAULTS[name][1:]
    assert (following["kind"], totals(following)) == ("done", [10] * 4)
    assert all(pids(failed))
    assert not set(pids(failed)) & set(pids(following))


@pytest.mark.parametrize(
    ("name", "state"), [("hang", "running"), ("silent", "silent"), ("segfault", "died"), ("raise", "raised")]
)
def test_the_culprit_leaves_its_stack(first, name, state):
    report = first[name]["reports"][2]
    assert (report["state"], report["phase"]) == (state, "before")
    assert "in misbehave" in report["stack"]


def test_a_waiting_rank_leaves_its_stack(first):
    report = first["hang"]["reports"][0]
    assert (report["state"], report["phase"]) == ("running", "sum")
    assert "in all_reduce" in report["stack"]


def test_workers_are_kept_when_all_refuse_even_if_one_is_slow(first):
    assert first["all refuse"]["message"] == "ranks 0-3 raised Refusal in phase 'before': no"
    assert pids(first["all refuse"]) == pids(first["exchange"])


def test_uneven_sends_and_receives_are_no_fault(first):
    assert first["exchange"]["kind"] == first["large"]["kind"] == "done"
    assert pids(first["exchange"]) == pids(first["large"])


def test_large_results_arrive_whole(first):
    assert [len(result["echo"]) for result in first["large"]["results"]] == [3_000_000] * 4


def test_output_travels_as_a_bounded_tail_with_its_own_task(launch, first):
    outputs = [report["output"] for report in first["print"]["reports"]]
    assert outputs[0] == ""
    assert "x the end\n" in outputs[1]
    assert len(outputs[1]) < 70_000
    assert first["compile"]["reports"][1]["output"] == ""
    assert first["talkative start"]["reports"][1]["output"] == "from python 你好\nfrom C\n"
    assert launch.stderr == ""


def test_compilation_does_not_count_against_the_timeout(first):
    assert first["compile"]["kind"] == "done"


def test_a_death_between_tasks_fails_neither_but_is_told(first):
    outcome = first["after an idle death"]
    assert outcome["kind"] == "done"
    assert "between tasks, rank 1 died of SIGALRM" in outcome["reports"][1]["output"]


def test_workers_that_cannot_start_give_the_cause(first):
    assert first["rejected start"]["error"] == "card 1 is busy"
    assert first["crashed start"]["error"].endswith("again: rank 1 died of SIGSEGV in phase 'start'")
    assert "[EI0019] HCCL cannot listen on its port" in first["coded start"]["error"]


def test_workers_wait_for_what_an_ended_process_still_holds(first):
    for name, code in (("first start, on a taken card", "EJ0001"), ("restart on a taken port", "EJ0003")):
        assert first[name]["kind"] == "done"
        output = first[name]["reports"][0]["output"]
        assert "the workers waited" in output and f"[{code}]" in output
    assert "[EL0004]" in first["first start, with no memory"]["error"]


def test_only_loopback_is_listened_on(first):
    assert first["listening"]["addresses"] == ["127.0.0.1"]


def test_nothing_is_left(launch):
    assert launch.status == 1
    wait_for(lambda: not launch.survivors())


def test_start_up_and_compilation_have_bounds_of_their_own(tmp_path):
    plan = {"steps": [step("slow", 1, before="compile", ranks=[0]), failing_start("stuck", "hang")]}
    with Launch(tmp_path, plan, MC2_COMPILE_TIMEOUT="0.2", MC2_START_TIMEOUT="2") as launch:
        lines = launch.wait()
    assert lines["slow"][0]["kind"] == "timeout"
    assert "within 0.2 s of compilation" in lines["slow"][0]["message"]
    assert "did not finish within 2 s (rank 1 in phase 'start')" in lines["stuck"][0]["error"]
