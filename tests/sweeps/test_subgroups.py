import shlex
from pathlib import Path

import pytest

from mc2_harness.cases.workbook import read_rows
from mc2_harness.cases.writer import write_workbook
from mc2_harness.op_interface.points import cells_of, modest_point
from mc2_harness.results.wording import shift_ranks
from tests.tool import launch, statuses
from tests.tools.subjects import OPERATORS

pytestmark = pytest.mark.slow

KERNELS = Path(__file__).with_name("subgroup_kernels.py")
SCATTER = "aclnnMatmulReduceScatter"


def write(folder, name, *rows):
    op = OPERATORS[name]
    cases = [{"case_name": name, **cells_of(op, modest_point(op, 2)), **row} for row in rows or [{}]]
    write_workbook(folder / "books" / f"{name}.xlsx", {"Sheet1": cases}, op)


def sweep(folder, *flags):
    return launch(folder, "--xlsx", "books", "--device", "cpu", "--timeout", 40, *flags)


def test_every_operator_runs_in_subgroups(tmp_path):
    for name in OPERATORS:
        write(tmp_path, name)
    done = sweep(tmp_path, "--subgroups", 2, "--scene", "determin")
    assert statuses(done.records) == dict.fromkeys(OPERATORS, "PASS")
    for record in done.records.values():
        assert (record.world_size, len(record.md5), record.repeatable) == (4, 4, [True] * 4)
        assert record.md5[:2] != record.md5[2:]


def test_a_wrong_rank_number_fails_only_in_a_subgroup_and_is_named_as_in_the_run(tmp_path):
    write(tmp_path, SCATTER, {"subgroups": 2}, {"case_name": "whole"})
    records = sweep(tmp_path, "--kernels", KERNELS).records
    assert statuses(records) == {SCATTER: "FAIL", "whole": "PASS"}
    assert records[SCATTER].ranks == [2]
    assert {output.rank for output in records[SCATTER].wrong_outputs} == {2}
    assert records[SCATTER].message.startswith("in the subgroup of ranks 2-3: ")
    assert records[SCATTER].message.endswith("rank 3 (wrong on rank 2)")
    assert {file.name for file in tmp_path.glob("runs/*/cases/*/*.pt")} == {"rank2.pt", "rank3.pt"}


def test_the_rerun_line_and_a_shrunk_case_keep_the_flag(tmp_path):
    write(tmp_path, SCATTER, {"world_size": None})
    [record] = sweep(tmp_path, "--kernels", KERNELS, "--subgroups", 2, "--world_size", 4).records.values()
    shrunk = launch(tmp_path, "shrink", *shlex.split(record.repro)[1:], "--time-budget", 1)
    assert "which reproduces it" in shrunk.stdout
    [case] = read_rows(tmp_path / "shrunk" / SCATTER / f"{SCATTER}.xlsx", None)
    assert (case.cells["world_size"], case.cells["subgroups"]) == (2, 2)


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--subgroups", 2, "--world_size", 3], "3 ranks do not split into 2 equal subgroups"),
        (["--world_size", 2], "it needs 4 ranks, and this run has 2"),
        (["--scene", "performance"], "cannot run subgroups"),
        (["--subgroups", 2, "--scene", "aclnn_golden"], "--subgroups would do nothing"),
    ],
)
def test_subgroups_that_cannot_run(tmp_path, flags, text):
    write(tmp_path, SCATTER, {"subgroups": 2})
    done = sweep(tmp_path, *flags)
    assert done.status != 0
    assert text in done.output


def test_only_the_numbers_of_ranks_are_shifted():
    text = "rank 1's rows 0-7 on rank 0, 2 copies of ranks 0-1, 3 (4 ranks)"
    assert shift_ranks(text, 4) == "rank 5's rows 0-7 on rank 4, 2 copies of ranks 4-5, 7 (4 ranks)"
