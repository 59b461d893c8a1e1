"""No step can end the doctor, hold it up, or look better than it was."""

import ctypes
import os
import signal
import time

import pytest

from mc2_harness.cli import doctor_run
from mc2_harness.engine.config import RunConfig
from mc2_harness.errors import InputError
from mc2_harness.scenes.table import SCENES
from mc2_harness.tools.doctor import cards
from mc2_harness.tools.doctor.checkup import Suspect
from mc2_harness.tools.doctor.runner import Step
from mc2_harness.tools.doctor.steps import all_steps, chosen_steps
from tests.doctor.outputs import WIDE, archive_in, row_with, statuses_in
from tests.tool import call, launch


def works(checkup):
    checkup.conclude("all is well")


def hangs(checkup):
    checkup.conclude("all is well")
    checkup.add("WARN", "seen before the hang", Suspect.NONE, "")
    time.sleep(600)


def crashes(checkup):
    ctypes.string_at(0)


def raises(checkup):
    raise KeyError("[red]a bug[/red]")


def refuses(checkup):
    raise InputError("cannot reach mysql://ci:pa55w0rd@db.invalid")


def interrupts(checkup):
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(600)


@pytest.fixture
def examine(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", WIDE["COLUMNS"])

    def run(*steps, seconds=600, timeout=0.1):
        config = RunConfig(SCENES["npu"], requested_device="cpu", out=tmp_path, timeout=timeout)
        steps = [step if isinstance(step, Step) else Step(step.__name__, step) for step in steps]
        return doctor_run.examine(config, (), steps, seconds), capsys.readouterr().out

    return run


def test_it_goes_on_after_a_step_that_fails_in_any_way(examine, tmp_path):
    status, output = examine(crashes, raises, refuses, Step("dependent", works, "crashes"), works)
    assert (status, list(statuses_in(output).values())) == (1, ["FAIL", "FAIL", "FAIL", "NOT RUN", "OK"])
    assert row_with(output, "Segmentation fault").steps == "crashes"
    assert row_with(output, "KeyError: '[red]a bug[/red]'").cause == "this tool"
    assert row_with(output, "mysql://***@db.invalid").cause == "the install"
    logs = archive_in(tmp_path)
    assert "in crashes" in logs["crashes.log"] and "in raises" in logs["raises.log"]


@pytest.mark.slow
def test_a_hung_step_leaves_time_for_the_others(examine, tmp_path):
    status, output = examine(hangs, Step("dependent", works, "hangs"), works, seconds=6)
    assert (status, list(statuses_in(output).values())) == (1, ["FAIL", "NOT RUN", "OK"])
    assert row_with(output, "did not finish within 3 s").steps == row_with(output, "before the hang").steps
    assert "in hangs" in archive_in(tmp_path)["hangs.log"]


def test_a_step_with_no_time_left_is_not_ok(examine):
    status, output = examine(hangs, works, seconds=0.3, timeout=60)
    assert (status, statuses_in(output)) == (1, {"hangs": "NOT RUN", "works": "NOT RUN"})
    assert "--time-budget" in row_with(output, "no time was left").advice


def test_an_interrupt_still_gives_the_table_and_the_archive(examine, tmp_path):
    status, output = examine(works, interrupts, raises)
    assert (status, row_with(output, "interrupted").steps) == (130, "interrupts, raises")
    assert "steps: 1 OK, 2 NOT RUN" in archive_in(tmp_path)["report.txt"]


def test_only_steps_that_all_worked_give_status_0(examine):
    assert examine(works)[0] == 0


class Card:
    model, chip = None, "910B"

    def __init__(self, number):
        {1: crashes, 2: lambda _: time.sleep(600)}.get(number, id)(None)


@pytest.mark.slow
def test_a_card_that_ends_or_hangs_its_process_costs_no_other_card(examine, monkeypatch):
    def four_cards(checkup):
        checkup.known.cards, checkup.known.versions = 4, {"cann": "8.5.0"}
        cards.check_cards(checkup)

    monkeypatch.setattr(cards, "Npu", Card)
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("HCCL_NPU_SOCKET_PORT_RANGE", "auto")
    monkeypatch.setenv("MC2_START_TIMEOUT", "600")
    output = examine(four_cards, timeout=3)[1]
    assert "SIGSEGV" in row_with(output, "card 1 does not work").problem
    assert "did not open within 3 s" in row_with(output, "card 2 does not work").problem
    assert "2 of 4 work" in output and "ran with ASCEND_RT_VISIBLE_DEVICES=0,3" in output
    assert row_with(output, "which CANN 8.5.0 forbids").status == "WARN"


def test_every_scene_has_a_step():
    names = {step.name for step in all_steps("npu")} | {"npu"}
    assert {name for name in SCENES if not name.startswith("one_hccl")} <= names


def test_a_chosen_step_brings_those_that_it_needs():
    names = [step.name for step in chosen_steps(["compare"], "npu")]
    assert names == ["install", "cann", "cards", "collectives", "mc2_save_npu", "compare"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--steps", "recover"], "Did you mean recovery?"),
        (["--steps", "cards"], "the cpu device has no step 'cards'"),
        (["--server_num", 2, "--dev_num", 1, "--master_ip", "127.0.0.1"], "on one server"),
        (["--time-budget", 0], "a positive number"),
    ],
)
def test_bad_flags_are_refused_in_one_line(capsys, tmp_path, words, message):
    status, output = call(capsys, "doctor", "--device", "cpu", "--out", tmp_path, *words)
    assert (status, output.count("\n"), list(tmp_path.iterdir())) == (2, 1, []) and message in output


@pytest.mark.slow
@pytest.mark.slow
def test_a_kernels_file_is_tested_for_the_operators_that_are_named(tmp_path):
    (tmp_path / "kernels.py").write_text(
        "def npu_mm_all_reduce_base(x1, x2, hcom, **_):\n    return x1 @ x2\n"
    )
    words = ("--device", "cpu", "--kernels", "kernels.py", "--steps", "operators")
    assert "needs the names" in launch(tmp_path, "doctor", *words).output
    run = launch(tmp_path, "doctor", "aclnnMatmulAllReduce", *words, **WIDE)
    assert (run.status, statuses_in(run.stdout)["operators"]) == (1, "FAIL")
    assert "the kernel" in run.stdout


def test_an_unknown_operator_is_refused(tmp_path):
    run = launch(tmp_path, "doctor", "aclnnMatmulAllReduc", "--device", "cpu")
    assert (run.status, list(tmp_path.iterdir())) == (2, [])
    assert "Did you mean aclnnMatmulAllReduce?" in run.stderr
