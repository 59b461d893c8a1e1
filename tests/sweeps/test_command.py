"""The command's flags, its answers to bad input, and its terminal."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest
from torch.distributed.run import parse_args

from mc2_harness.cli import sweep as sweep_command
from mc2_harness.cli.parser import Parser
from tests.sweeps.books import ALL_REDUCE, GATHER, KERNELS, SCATTER, book, case, deed, plain_cases
from tests.tool import ROOT, launch, records_in, statuses

BOOK = f"{ALL_REDUCE}.xlsx"
FILES = {
    "syntax.py": "def npu_mm_all_reduce_base(:",
    "misnamed.py": "def npu_mm_allreduce_base(): ...",
    "exits.py": "raise SystemExit(0)",
    "kernels.txt": "",
    "file": "",
}
BAD_INPUT = {
    "--xlsx absent.xlsx": "absent.xlsx",
    "--sheet level0": "Sheet1",
    "--xlsx aclnnMatmulAllReduse.xlsx": f"Did you mean {ALL_REDUCE}",
    "--scene determine": "Did you mean determin",
    "--num 9": "9",
    "--num 0": "0",
    "--num 2 1": "2",
    "--num 1 2 3": "not 3 numbers",
    "--world_size 99999": "1 to 1024",
    "--ep 3 --tp 2": "must be the world size",
    "--timeout nan": "positive number",
    "--scene dfx --stress 5": "would do nothing",
    "--server_num 2": "--dev_num",
    "--server_num 9999 --dev_num 8": "limit of 1024",
    "--bd=mysql://me:secret@db": "mysql://***@db",
    "--out file": "cannot write file",
    "--kernels absent.py": "no such file",
    "--kernels kernels.txt": "expected a Python file",
    "--kernels syntax.py": "SyntaxError",
    "--kernels exits.py": "does not load",
    "--kernels misnamed.py": "Did you mean npu_mm_all_reduce_base",
    "--soc 910B": "torch_npu does not load",
}


@pytest.mark.parametrize("words", BAD_INPUT)
@pytest.mark.slow
def test_bad_input_gets_one_line(tmp_path, words):
    (tmp_path / "aclnnMatmulAllReduse.xlsx").write_bytes(book(tmp_path, plain_cases(2)).read_bytes())
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    run = launch(tmp_path, "--xlsx", BOOK, "--world_size", 2, *words.split())
    [line] = run.stderr.splitlines()
    assert run.status == 2 and line.startswith("error: ") and BAD_INPUT[words] in line.replace("'", "")
    assert not list(tmp_path.glob("*.csv"))


@pytest.mark.parametrize("words", ["--help", "--xlsx absent.xlsx"])
def test_help_and_a_missing_workbook_need_no_torch(tmp_path, words):
    imports = launch(tmp_path, *words.split(), env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert " mc2_harness.cli.main\n" in imports and " torch\n" not in imports


def test_torchrun_passes_every_flag_on():
    parser = Parser()
    sweep_command.add_arguments(parser)
    # torchrun may take --num for its own --numa-binding, which is why --cases exists.
    for flag in sorted(set(parser._option_string_actions) - {"--num"}):
        assert parse_args(["mc2_test.py", flag, "1"]).training_script_args == [flag, "1"]


def test_under_torchrun_a_crash_costs_one_case(tmp_path):
    book(tmp_path, [deed("segfault"), case("next")])
    run = launch(tmp_path, "--xlsx", BOOK, "--kernels", KERNELS, torchrun=2)
    assert run.status == 1 and run.stdout.count("1 PASS, 1 CRASH") == 1
    assert records_in(tmp_path)["segfault"].ranks == [1]


@pytest.mark.slow
def test_under_torchrun_bad_input_is_said_once(tmp_path):
    run = launch(tmp_path, "--xlsx", BOOK, "--scene", "npv", torchrun=4)
    assert run.status == 1 and run.stderr.count("error: no scene is called 'npv'") == 1


@pytest.mark.slow
def test_several_workbooks_are_shuffled_the_same_way_each_time(tmp_path):
    paths = [book(tmp_path, plain_cases(6), op) for op in (ALL_REDUCE, SCATTER)]

    def order(*words):
        run = launch(tmp_path, "--num", 2, 99, "--world_size", 2, "--xlsx", *words)
        return [(record.op, record.case_number) for record in run.run.records]

    mixed, alone, alone_mixed = order(*paths), order(paths[0]), order(paths[0], "--mix", 1)
    assert mixed == order(*paths) != sorted(mixed) and len(mixed) == 10
    assert alone == sorted(alone_mixed) != alone_mixed


@pytest.mark.slow
def test_the_rerun_command_repeats_a_failure(tmp_path):
    book(tmp_path, [case("first"), deed("steadily_wrong")], sheet="level 0")
    failure = launch(tmp_path, "--xlsx", BOOK, "--world_size", 2, "--kernels", KERNELS).records[
        "steadily_wrong"
    ]
    [again] = launch(tmp_path, *shlex.split(failure.repro)[1:]).records.values()
    assert (again.status, again.message) == ("FAIL", failure.message)


def test_a_run_that_cannot_start_leaves_no_green_junit_file(tmp_path):
    (tmp_path / "junit.xml").write_text('<testsuites errors="0" />')
    assert launch(tmp_path, "--xlsx", "absent.xlsx", "--junit", "junit.xml").status == 2
    assert 'errors="1"' in (tmp_path / "junit.xml").read_text()


def test_a_sweep_warns_of_a_header_that_it_ignores(tmp_path):
    workbook = openpyxl.load_workbook(book(tmp_path, plain_cases(2)))
    next(cell for cell in workbook.active[1] if cell.value == "is_bias").value = "IsBias"
    workbook.save(tmp_path / BOOK)
    assert launch(tmp_path, "--xlsx", BOOK, "--world_size", 1).stderr.count("meant to be is_bias?") == 1


@pytest.mark.slow
def test_a_full_log_costs_no_case(tmp_path):
    book(tmp_path, plain_cases(2))
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, ROOT / "mc2_test.py", "--xlsx", BOOK, "--world_size", "1"]
        done = subprocess.run(command, cwd=tmp_path, stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr, len(records_in(tmp_path))) == (0, b"", 2)


@pytest.mark.slow
def test_skips_and_the_exit_status(tmp_path):
    book(tmp_path, [case("fits"), case("too_many", world_size=4)])
    flags = ("--xlsx", BOOK, "--world_size", 2)
    assert [launch(tmp_path, *flags, *more).status for more in ([], ["--fail-on-skip"], ["--num", 2])] == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize("words", ["--scene cpu", "--device cpu"])
@pytest.mark.slow
def test_cpu_results_are_kept_apart_on_an_ascend_server(tmp_path, words):
    book(tmp_path, [case("only", world_size=2)])
    run = launch(tmp_path, "--xlsx", BOOK, *words.split(), ASCEND_HOME_PATH=str(tmp_path))
    assert [file.name for file in tmp_path.glob("*.csv")] == [f"{ALL_REDUCE}_cpu_result.csv"]
    assert run.status == 0 and "says nothing about an NPU" in run.stdout


@pytest.mark.slow
def test_pytorchs_own_fallbacks_pass(tmp_path):
    paths = [ROOT / "excel" / f"{op}.xlsx" for op in (GATHER, SCATTER)]
    kernels = ROOT / "examples" / "pytorch_kernels.py"
    run = launch(tmp_path, "--xlsx", *paths, "--num", 1, 8, "--world_size", 4, "--kernels", kernels)
    assert list(statuses(run.records).values()) == ["PASS"] * 16
    assert "the device's own kernel ran" not in run.stdout


@pytest.mark.slow
def test_an_ascii_terminal_and_a_closed_pipe_cost_nothing(tmp_path):
    book(tmp_path, [case("用例"), deed("wait_for_gate"), case("last")])
    command = [
        sys.executable,
        ROOT / "mc2_test.py",
        "--xlsx",
        BOOK,
        "--world_size",
        "2",
        "--kernels",
        KERNELS,
    ]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes) as process:
        lines = [process.stdout.readline() for _ in range(2)]
        process.stdout.close()
        (tmp_path / "gate").touch()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    assert rb"\u7528\u4f8b" in lines[1] and len(records_in(tmp_path)) == 3
