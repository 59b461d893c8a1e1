"""--cases, -k, several sheets, --seed, --repeat, -x and --show-output."""

import shlex
from pathlib import Path

import pytest
from junitparser import JUnitXml

from mc2_harness.cases.case import Case, Origin
from mc2_harness.cases.choosing import named, numbered, spans_in
from mc2_harness.cases.writer import write_workbook
from mc2_harness.cli import sweep
from mc2_harness.cli.parser import Parser
from mc2_harness.engine.config import RunConfig
from mc2_harness.errors import InputError
from mc2_harness.op_interface.loading import load_operators
from mc2_harness.results.store import load_run
from mc2_harness.scenes.table import SCENES
from tests.sweeps.books import ALL_REDUCE, case
from tests.tool import call, launch, statuses

NAMES = ["m1", "m12", "a+b (x)", "open[", "第二", "z"]
CASES = [Case.of({"case_name": name}, origin=Origin(number=number)) for number, name in enumerate(NAMES, 1)]
RANKS = ("--device", "cpu", "--world_size", 2, "--kernels", Path(__file__).with_name("kernels.py"))


@pytest.mark.parametrize(
    ("words", "numbers"),
    [
        ("2", [2]),
        ("2 4", [2, 3, 4]),
        ("2,4", [2, 4]),
        ("2, 4", [2, 4]),
        ("1,4-5", [1, 4, 5]),
        ("5-99 1", [1, 5, 6]),
        ("3 - 4，1,3", [1, 3, 4]),
    ],
)
def test_numbers(words, numbers):
    assert [each.origin.number for each in numbered(CASES, spans_in(words.split()), "book")] == numbers


@pytest.mark.parametrize(
    ("words", "message"),
    [("1 2 3", "write 1,2,3"), ("1,7", "no case 7"), ("4-2", "backwards"), ("1-", "a list"), (",", "a list")],
)
def test_every_part_of_a_list_must_choose_a_case(words, message):
    with pytest.raises(InputError, match=message):
        numbered(CASES, spans_in(words.split()), "book")


def test_a_pattern_is_searched_for_and_every_name_chooses_its_case():
    assert [each.name for each in named(CASES, "^m1|z")] == ["m1", "m12", "z"]
    assert all(each in named(CASES, each.name) for each in CASES)
    for pattern, message in (("m13", "matches none of the 6"), ("(", "nor a regular expression")):
        with pytest.raises(InputError, match=message):
            named(CASES, pattern)


def test_short_forms_of_the_first_flags_keep_their_meaning(capsys):
    sweep.add_arguments(parser := Parser("mc2-test"))
    args = parser.parse_args(shlex.split("--e 2 --k a.py --n 3 --f --p b.py --ca 4 --she s --res --x c.xlsx"))
    assert (args.ep, args.kernels.name, args.cases, args.sheet) == (2, "a.py", ["4"], ["s"])
    assert "--cases is given twice" in capsys.readouterr().err


@pytest.mark.parametrize(("repeat", "scene"), [(0, "npu"), (2, "performance"), (2, "dfx")])
def test_repeats_that_would_do_nothing_are_refused(repeat, scene):
    with pytest.raises(InputError, match="--repeat"):
        RunConfig(SCENES[scene], repeat=repeat)


def write(folder, **sheets):
    write_workbook(path := folder / f"{ALL_REDUCE}.csv", sheets, load_operators()[ALL_REDUCE])
    return path


@pytest.mark.slow
def test_a_run_that_stopped_is_red_until_it_is_resumed_and_rerun(tmp_path, capsys):
    book = write(
        tmp_path, a=[case("good"), case("bad", m=13), case("other")], b=[case("good"), case("good_too")]
    )
    words = "--xlsx", book, "--sheet", "a", "b", "-k", "good|bad", *RANKS
    stopped = launch(tmp_path, *words, "-x", "--junit", "out.xml")
    assert (stopped.status, statuses(stopped.records)) == (1, {"good": "PASS", "bad": "FAIL"})
    assert [each.message for each in stopped.run.missing] == ["no result: -x stopped the run at bad"] * 2
    assert JUnitXml.fromfile(str(tmp_path / "out.xml")).errors >= 2
    assert (
        call(capsys, "report", tmp_path, "--gate", "all", "--out", tmp_path, "--xlsx-out", tmp_path / "copy")[
            0
        ]
        == 1
    )
    assert (tmp_path / "copy" / f"{ALL_REDUCE}.xlsx").is_file()

    resumed = launch(tmp_path, *words, "--resume")
    assert resumed.run.info.id == stopped.run.info.id and "(2 already done)" in resumed.stdout
    assert (resumed.status, len(resumed.run.records), resumed.run.missing) == (1, 4, [])
    assert statuses(launch(tmp_path, "--rerun-failed", "latest").records) == {"bad": "FAIL"}


@pytest.mark.slow
def test_repeats_take_fresh_data_and_a_failure_names_its_seed(tmp_path):
    book = write(tmp_path, Sheet1=[case("good", seed=50), case("by_chance", m=14)])
    run = launch(tmp_path, "--xlsx", book, "--seed", 0, "--repeat", 12, *RANKS)
    good, failed = run.records["good"], run.records["by_chance"]
    assert (run.status, good.notes) == (1, ["it passed with each of the seeds 0 to 11"])
    words = shlex.split(failed.repro)[1:]
    seed = int(words[words.index("--seed") + 1])
    assert seed > 0 and "--repeat" not in words and f"this is with seed {seed}," in failed.notes[-1]
    assert launch(tmp_path, *words).records["by_chance"].wrong_outputs == failed.wrong_outputs
    assert statuses(launch(tmp_path, "--rerun-failed", run.run.info.id).records) == {"by_chance": "FAIL"}


@pytest.mark.slow
def test_output_is_labelled_and_survives_a_crash_and_an_endless_print(tmp_path):
    book = write(tmp_path, Sheet1=[case("prints", m=15), case("crashes", m=16), case("chatters", m=17)])
    run = launch(tmp_path, "--xlsx", book, "--show-output", "--timeout", 3, *RANKS)
    assert statuses(run.records) == {"prints": "PASS", "crashes": "CRASH", "chatters": "TIMEOUT"}
    before_the_result = run.stdout.partition("PASS")[0].splitlines()[1:]
    lines = ("from [b]Python", "from C, with no line end")
    assert sorted(before_the_result) == sorted(
        f"[rank {rank}, call {number}] {line}" for rank in (0, 1) for number in (1, 2, 3) for line in lines
    )
    assert (
        "[rank 1, call 1] last words" in run.stdout and "\x1e" not in run.stdout and "\\x1e" not in run.stdout
    )
    assert "from C" not in launch(tmp_path, "--xlsx", book, "-k", "prints", *RANKS).output
    assert not load_run(tmp_path).missing
