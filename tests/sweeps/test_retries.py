"""--retries, --rerun-failed and --waivers on real ranks."""

import json
import shutil

import pytest

from tests.sweeps.books import ALL_REDUCE, book, case
from tests.tool import ROOT, call, launch, statuses

pytestmark = pytest.mark.slow

ROWS = [case("good", m=8), case("flake", m=32), case("known", m=8, k=260)]
FLAGS = ("--xlsx", f"{ALL_REDUCE}.xlsx", "--kernels", "tuesday/kernels.py", "--world_size", 2)
KNOWN = f'[[waiver]]\nop = "{ALL_REDUCE}"\ncase = "known"\nfault = "inner-tail"\nreason = "bug 17"\n'
FLAKE = f'[[waiver]]\nop = "{ALL_REDUCE}"\ncase = "flake"\nstatus = "FLAKY"\nreason = "bug 18"\n'


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(ROOT / "examples/night", tmp_path, dirs_exist_ok=True)
    book(tmp_path, ROWS)
    return tmp_path


def test_a_case_that_passes_on_new_workers_is_flaky_and_red_until_waived(folder):
    (folder / "w.toml").write_text(KNOWN)
    flags = (*FLAGS, "--waivers", "w.toml", "--junit", "junit.xml")
    run = launch(folder, *flags, "--retries", 2)
    found = {
        name: (each.status, each.attempt, each.is_flaky, each.waiver) for name, each in run.records.items()
    }
    assert found == {
        "good": ("PASS", 1, False, None),
        "flake": ("PASS", 2, True, None),
        "known": ("FAIL", 3, False, "bug 17"),
    }
    assert run.status == 1 and "FLAKY case 2" in run.stdout and "2 PASS, 1 FAIL (1 flaky)" in run.stdout
    assert 'failures="1"' in (folder / "junit.xml").read_text()
    assert ["known", "0", "FAIL"] in run.csv(f"{ALL_REDUCE}_result.csv")

    (folder / "w.toml").write_text(KNOWN + FLAKE)
    run = launch(folder, *flags, "--retries", 2, "--resume")
    assert (run.status, run.records["known"].attempt) == (0, 3)
    assert "flake  bug 18" in run.stdout and "<failure" not in (folder / "junit.xml").read_text()

    (folder / "w.toml").write_text(KNOWN + FLAKE + KNOWN.replace("known", "good"))
    run = launch(folder, *flags, "--resume")
    assert run.status == 1 and "good (bug 17) pass: remove it" in run.stderr
    assert "remove it" in (folder / "junit.xml").read_text()


@pytest.mark.slow
def test_a_rerun_has_the_failed_cases_and_the_flags_of_the_earlier_run(folder):
    first = launch(folder, *FLAGS, "--stress", 1).run
    book(folder, [case("new"), *ROWS])
    rerun = launch(folder, "--rerun-failed", "latest")
    assert (rerun.status, statuses(rerun.records)) == (1, {"flake": "PASS", "known": "FAIL"})
    assert rerun.run.info.rerun_of == first.info.id and "--stress 1" in rerun.records["known"].repro

    own_flags = launch(folder, *FLAGS[:2], "--world_size", 2, "--rerun-failed", "latest")
    assert (own_flags.status, statuses(own_flags.records)) == (0, {"known": "PASS"})
    for words, message in (
        (["latest"], "has no case that failed"),
        ([first.info.id, "--shard", "0/2"], "takes no shard"),
        ([first.info.id, "--cases", 1, 3], "are not among the cases now, such as known"),
    ):
        refused = launch(folder, "--rerun-failed", *words)
        assert refused.status == 2 and message in refused.stderr


def test_a_suite_gives_its_waivers_to_every_sweep(folder, capsys):
    suite = folder / "suite.toml"
    suite.write_text(f'waivers = "waivers.toml"\n[[910B.sweeps]]\nworkbooks = ["{ALL_REDUCE}.xlsx"]\n')
    [[command]] = (
        group["commands"] for group in json.loads(call(capsys, "plan", suite, "--json")[1])["910B"]
    )
    assert command[command.index("--waivers") + 1] == str(folder / "waivers.toml")
    (folder / "waivers.toml").unlink()
    status, output = call(capsys, "plan", suite)
    assert status == 2 and "cannot read" in output
