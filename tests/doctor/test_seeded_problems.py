"""The doctor on servers with problems, through the real torch_npu over the stand-in libraries."""

import pytest

from mc2_harness.op_interface.loading import CANN_DEFECTS
from mc2_harness.results.store import load_run
from mc2_harness.results.waiver_file import read_waivers
from tests.doctor.outputs import WIDE, archive_in, row_with, statuses_in
from tests.standin.machine import Fault, StandIn
from tests.standin.troubles import FREES_SLOWLY, busy_port, dead_card
from tests.tool import launch

pytestmark = pytest.mark.slow

RIGHT, WRONG, ABSENT = "aclnnMatmulReduceScatter", "aclnnAllGatherMatmul", "aclnnGroupedMatMulAllReduce"
SECRETS = {"HCCL_VENDOR_TOKEN": "t0ken-of-the-team", "MC2_DB_URL": "mysql://ci:pa55w0rd@db.invalid/results"}
PATIENT = ("--time-budget", 3000, "--timeout", 300)


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("troubled")
    server = StandIn(folder / "server", faults=(Fault(WRONG, "wrong"),))
    variables = WIDE | SECRETS | FREES_SLOWLY | dead_card(5) | {"ASCEND_RT_VISIBLE_DEVICES": "4,5,6"}
    words = ("doctor", RIGHT, WRONG, ABSENT, "--steps", "arithmetic", "operators", "recovery", *PATIENT)
    with busy_port() as port:
        return launch(folder, *words, env=server.environment() | variables | port)


@pytest.mark.parametrize(
    ("problem", "status", "step", "cause", "advice"),
    [
        ("card 5 does not work", "FAIL", "cards", "the install", "ASCEND_RT_VISIBLE_DEVICES=4,6"),
        ("cannot listen on its port", "FAIL", "collectives", "the install", "HCCL_IF_BASE_PORT"),
        ("a card frees slowly", "WARN", "recovery", "the install", "MC2_RELEASE_TIMEOUT"),
        ("needs the package mindspeed", "WARN", "operators", "the install", "not tested"),
        (f"{WRONG}, case", "FAIL", "operators", "the kernel", f"mc2-test --op {WRONG} --cases"),
    ],
)
def test_each_problem_is_named_with_its_cause(troubled, problem, status, step, cause, advice):
    row = row_with(troubled.stdout, problem)
    assert (row.status, row.steps, row.cause) == (status, step, cause) and advice in row.advice


def test_it_goes_on_with_the_sound_cards_and_another_port(troubled):
    assert troubled.status == 1
    assert statuses_in(troubled.stdout) == {
        "install": "OK",
        "cann": "OK",
        "cards": "FAIL",
        "collectives": "FAIL",
        "arithmetic": "OK",
        "operators": "FAIL",
        "recovery": "WARN",
    }
    assert "HCCL are exact on 2 ranks" in troubled.stdout and RIGHT not in troubled.stdout
    assert "3 PASS, 3 FAIL, 3 SKIP of 3 operators" in troubled.stdout


def test_the_cases_run_with_the_list_of_canns_defects(troubled):
    [out] = troubled.folder.glob("doctor-*/operators")
    assert load_run(out).info.waivers.tables == read_waivers(CANN_DEFECTS).tables


def test_the_archive_has_the_evidence_but_no_tensor_and_no_secret(troubled):
    texts = archive_in(troubled.folder)
    assert list(troubled.folder.glob("doctor-*/**/*.pt"))
    assert {name.rpartition(".")[2] for name in texts} == {"txt", "log", "json", "jsonl"}
    assert "card 5 does not work" in texts["report.txt"] and "torch_npu: 2." in texts["report.txt"]
    assert "ASCEND_RT_VISIBLE_DEVICES=4,5,6" in texts["environment.txt"]
    assert any("plog" in name for name in texts) and any(name.endswith("results.jsonl") for name in texts)
    [record] = troubled.folder.glob("doctor-*/operators/runs/2*/run.json")
    assert "t0ken" in record.read_text()
    assert not [name for name, text in texts.items() if "t0ken" in text or "pa55w0rd" in text]


def test_without_cann_it_says_so_and_runs_what_needs_none(tmp_path):
    environment = StandIn(tmp_path / "server").environment(with_cann=False) | WIDE
    run = launch(tmp_path, "doctor", RIGHT, "--steps", "operators", "cpu", *PATIENT, env=environment)
    row = row_with(run.stdout, "torch_npu does not load")
    assert (run.status, row.cause) == (1, "the install") and "Install CANN" in row.advice
    assert row_with(run.stdout, "the step cann failed").steps == "cards, collectives, operators"
    assert list(statuses_in(run.stdout).values()) == ["OK", "FAIL", "NOT RUN", "NOT RUN", "NOT RUN", "OK"]
    assert "torch_npu does not load" in archive_in(tmp_path)["report.txt"]
