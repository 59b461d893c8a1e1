"""Ranks that hang, die or raise, and rows that cannot run, each cost one case."""

import pytest

from tests.sweeps.books import ALL_REDUCE, KERNELS, book, case, deed, plain_cases
from tests.tool import launch

pytestmark = pytest.mark.slow

MISHAPS = {
    "hang": ("TIMEOUT", "rank 3 did not finish within 4 s in phase 'fused'"),
    "segfault": ("CRASH", "rank 3 died of SIGSEGV"),
    "kill": ("CRASH", "rank 3 died of SIGKILL"),
    "out_of_memory": ("ERROR", "[out-of-memory]"),
    "raise_alone": ("ERROR", "rank 3 raised ValueError in phase 'fused': only this rank is unhappy"),
}
UNFIT = [
    (case("bad_cell", input_tensor_dtype="fp17"), "ERROR", "(input_tensor_dtype)"),
    (case("huge", m=10**9, k=10**6), "ERROR", "GiB of host memory"),
    (case("absurd", m=10**17, k=10**17), "ERROR", "Sheet1"),
    (case("huge_world", world_size=10**9), "ERROR", "past the limit of 1024"),
    (case("more_ranks", world_size=16), "SKIP", "it needs 16 ranks, and this run has 4"),
]
HOSTILE = ["../../escape", "=1+1", "$(touch pwned); `touch pwned`", "[bold red]x[/]", '用例,"一"', "x" * 400]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults") / "work"
    mishaps = map(deed, [*MISHAPS, "extra_collective"])
    rows = [row for pair in zip(mishaps, plain_cases(6), strict=True) for row in pair]
    rows += [*(row for row, _, _ in UNFIT), *(deed("steadily_wrong", name) for name in HOSTILE)]
    path = book(folder, [*rows, case("fewer_ranks", world_size=2)])
    return launch(folder, "--xlsx", path, "--world_size", 4, "--kernels", KERNELS, "--timeout", 4)


@pytest.mark.parametrize("name", MISHAPS)
def test_a_mishap_has_its_status_and_culprit(run, name):
    record, (status, words) = run.records[name], MISHAPS[name]
    assert (record.status, record.ranks) == (status, [3]) and words in record.message, record.message


def test_a_corrupted_communicator_is_blamed_on_its_rank(run):
    record = run.records["extra_collective"]
    assert record.status in ("ERROR", "TIMEOUT", "CRASH") and record.ranks == [3], record.message


def test_the_case_after_each_mishap_passes(run):
    assert [run.records[row["case_name"]].status for row in plain_cases(6)] == ["PASS"] * 6
    assert (run.status, run.run.info.exit_status) == (1, 1)


def test_each_ranks_stack_is_kept(run):
    [folder] = run.run.folder.glob("cases/*-hang-*")
    assert sorted(file.name for file in folder.iterdir()) == [f"rank{rank}.txt" for rank in range(4)]
    assert "in _alone" in (folder / "rank3.txt").read_text()


@pytest.mark.parametrize(("row", "status", "words"), UNFIT, ids=[row["case_name"] for row, _, _ in UNFIT])
def test_a_row_that_cannot_run_is_reported_before_any_that_can(run, row, status, words):
    record = run.records[row["case_name"]]
    assert record.status == status and words in record.message, record.message
    assert record in run.run.records[: len(UNFIT)]


def test_the_result_file_has_one_row_per_rank_and_none_for_a_skip(run):
    rows = run.csv(f"{ALL_REDUCE}_result.csv")
    assert [row for row in rows if row[0] == "kill"] == [["kill", str(rank), "FAIL"] for rank in range(4)]
    assert [row[1:] for row in rows if row[0] == "fewer_ranks"] == [["0", "PASS"], ["1", "PASS"]]
    assert "more_ranks" not in {row[0] for row in rows + run.csv("case_name.csv")}


def test_case_names_stay_text(run):
    assert all(run.records[name].status == "FAIL" and name in run.stdout for name in HOSTILE)
    assert list(run.folder.parent.iterdir()) == [run.folder] and not list(run.folder.rglob("pwned"))
    assert {file.parents[1].name for file in run.folder.rglob("rank0.pt")} == {"cases"}
    assert ["'=1+1"] in run.csv("case_name.csv")
