"""A result holds only for the run and the build that gave it."""

import os
import signal

import psutil
import pytest

from mc2_harness.engine.build import first_change, setup_of, versions_of
from mc2_harness.engine.config import RunConfig
from mc2_harness.results.loaded_code import LOADED
from mc2_harness.scenes.table import SCENES
from tests.launch.launches import wait_for
from tests.results.samples import info, record, stored_run
from tests.sweeps.books import ALL_REDUCE, GATHER, KERNELS, book, case, deed
from tests.tool import call, launch, start, statuses

pytestmark = pytest.mark.slow

BOOK = ("--xlsx", f"{ALL_REDUCE}.xlsx", "--world_size", 1)
MINE = (*BOOK, "--kernels", "mine.py")
KERNEL = """
import os, runpy
def npu_mm_all_reduce_base(x1, x2, hcom, **_):
    {}
    return (x1.float() @ x2.float() * FACTOR).to(x1.dtype)
"""
WAYS = {
    "lazily": "from factor import FACTOR",
    "by path": "FACTOR = runpy.run_path('factor.py')['FACTOR']",
}


def write_kernel(folder, line="FACTOR = 1"):
    (folder / "mine.py").write_text(KERNEL.format(line))


@pytest.mark.parametrize("way", WAYS)
def test_resuming_starts_afresh_when_a_loaded_module_has_changed(tmp_path, way):
    book(tmp_path, [case("only")])
    write_kernel(tmp_path, WAYS[way])
    (tmp_path / "factor.py").write_text("FACTOR = 1")
    assert launch(tmp_path, *MINE).status == 0
    assert "0 cases (1 already done)" in launch(tmp_path, *MINE, "--resume").stdout
    (tmp_path / "factor.py").write_text("FACTOR = 1.5")
    run = launch(tmp_path, *MINE, "--resume", "failed")
    assert run.status == 1 and "factor.py has changed since then, so a new run starts" in run.stderr


def test_a_build_that_changes_between_two_workers_stops_the_run(tmp_path):
    book(tmp_path, [case("crashes", m=9), case("would_pass")])
    write_kernel(tmp_path, "FACTOR = len(x1) == 8 or (open(__file__, 'a').write('#') and os._exit(1))")
    run = launch(tmp_path, *MINE)
    assert run.status == 2 and "mine.py changed during the run" in run.stderr
    assert [each.case_name for each in run.run.missing] == ["would_pass"]


def test_labels_custom_operators_and_search_paths_are_part_of_the_build(tmp_path, monkeypatch):
    def current(label="a"):
        config = RunConfig(SCENES["npu"], requested_device="npu", label=label)
        return info(versions=versions_of(config), setup=setup_of(config))

    (tmp_path / LOADED).touch()
    (tmp_path / "vendors").mkdir()
    (tmp_path / "vendors/kernel.o").write_text("old")
    monkeypatch.setenv("ASCEND_OPP_PATH", str(tmp_path))
    earlier = current()
    assert first_change(tmp_path, earlier, current()) is None
    assert "label" in first_change(tmp_path, earlier, current("b"))
    assert "does not record" in first_change(tmp_path, info(format_version=1), current())
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert "LD_LIBRARY_PATH" in first_change(tmp_path, earlier, current())
    (tmp_path / "vendors/kernel.o").write_text("new")
    assert "custom_ops" in first_change(tmp_path, earlier, current())


def test_a_run_that_is_killed_at_its_start_is_the_one_to_resume(tmp_path):
    book(tmp_path, [case("only")])
    write_kernel(tmp_path, "FACTOR = float(os.environ.get('FACTOR', 1))")
    (tmp_path / "ops.py").write_text("import os\nif 'DIE' in os.environ: os.kill(os.getpid(), 9)")
    words = (*MINE, "--plugin", "ops.py", "--junit", "junit.xml")
    assert launch(tmp_path, *words).status == 0
    assert launch(tmp_path, *words, DIE="1").status == -9
    assert 'errors="1"' in (tmp_path / "junit.xml").read_text()
    assert launch(tmp_path, *words, "--resume", FACTOR="2").status == 1


@pytest.mark.parametrize("refused", ["--timeout 5m", "--scene none", "--no-such-flag", "--sheet absent"])
def test_a_refused_command_leaves_nothing_green(tmp_path, capsys, monkeypatch, refused):
    monkeypatch.chdir(tmp_path)
    book(tmp_path, [case("only")])
    stored_run(tmp_path / "out", [record(1)])
    (tmp_path / "junit.xml").write_text('<testsuites errors="0" />')
    assert call(capsys, *BOOK, *refused.split(), "--junit=junit.xml", "--out", "out")[0] == 2
    assert 'errors="1"' in (tmp_path / "junit.xml").read_text()
    status, output = call(capsys, "report", "out", "--gate", "all")
    assert status == 1 and "has not finished" in output and refused.split()[-1] in output


def test_a_refused_suite_leaves_nothing_green(tmp_path, capsys):
    stored_run(tmp_path, [record(1)])
    (tmp_path / "suite.toml").write_text("[broken")
    assert call(capsys, "plan", tmp_path / "suite.toml", "--run", 0, "--out", tmp_path)[0] == 2
    status, output = call(capsys, "report", "--out", tmp_path, "--gate", "all")
    assert status == 1 and "is not TOML" in output


def test_a_kernels_file_must_replace_something_that_the_run_calls(tmp_path):
    book(tmp_path, [case("reduce")])
    book(tmp_path, [case("gather", n=128)], GATHER)
    misspelt = KERNEL.format("FACTOR = 1").replace("all_reduce", "allreduce")
    (tmp_path / "mine.py").write_text(
        f"{misspelt}\nfrom tests.shipped_kernels import kernels\n"
        "npu_all_gather_base_mm = kernels()['npu_all_gather_base_mm']"
    )
    alone = launch(tmp_path, *MINE)
    assert alone.status == 2 and "Did you mean npu_mm_all_reduce_base?" in alone.stderr
    assert launch(tmp_path, *MINE, "--scene", "aclnn").status == 2
    for words in (("shrink", *BOOK), ("selftest", ALL_REDUCE)):
        assert "replaces no kernel" in launch(tmp_path, *words, "--kernels", "mine.py").stderr
    both = launch(tmp_path, "--xlsx", ".", "--world_size", 2, "--kernels", "mine.py", "--junit", "junit.xml")
    assert both.status == 0 and "the device's own kernel ran" in (tmp_path / "junit.xml").read_text()


def test_so_must_one_for_an_operator_that_does_not_name_its_kernel(tmp_path):
    (tmp_path / "mine.py").write_text("def npu_mm_allreduce_base(): ...")
    (tmp_path / "ops.py").write_text(
        "import mc2_harness as mc2\n"
        f"from mc2_harness.op_interface.loading import load_operators\n"
        f"@mc2.register('Mine')\nclass Mine(load_operators()['{ALL_REDUCE}']):\n    entry = ''"
    )
    words = ("--plugin", "ops.py", "--op", "Mine", "--set", "m=4", "--kernels", "mine.py", "--world_size", 1)
    for more in ((), ["--resume"]):
        run = launch(tmp_path, *words, *more)
        assert run.status == 2 and "replaces no kernel that this run calls" in run.stderr


def test_a_kernel_that_forks_moves_or_floods_disturbs_nothing(tmp_path):
    book(tmp_path, [case("forks", m=1), case("floods", m=2), case("moves", m=3), case("next")])
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "mine.py").write_text("""
import os, sys, time
def npu_mm_all_reduce_base(x1, x2, hcom, **_):
    if len(x1) == 1:
        os.waitpid(os.fork() or sys.exit(0), 0)
    if len(x1) == 2:
        os.write(1, bytes(8 << 20) + b"the end")
        while os.fstat(1).st_size > 1 << 20:
            time.sleep(0.05)
    if len(x1) == 3:
        os.chdir(os.path.dirname(__file__) + "/elsewhere")
    return (x1.float() @ x2.float() + (len(x1) == 3)).to(x1.dtype)
""")
    run = launch(tmp_path, *MINE, "--timeout", 60)
    assert statuses(run.records) == {"forks": "PASS", "floods": "PASS", "moves": "FAIL", "next": "PASS"}
    assert list(run.run.folder.glob("cases/3-*/rank0.pt")) and not list(tmp_path.glob("elsewhere/*"))
    assert next(run.run.folder.glob("cases/2-*/rank0.txt")).read_text().endswith("the end")


SUITE = '[[910B.sweeps]]\nworkbooks = [".."]\nflags = ["--kernels", "beside.py", "--world_size", "2"]'


@pytest.fixture
def suite(tmp_path):
    (tmp_path / "suites").mkdir()
    (tmp_path / "suites/beside.py").write_text(KERNELS.read_text())
    (tmp_path / "suites/night.toml").write_text(SUITE)
    return "suites/night.toml"


def test_a_suites_group_ends_with_its_command_and_finds_the_files_beside_it(tmp_path, suite):
    book(tmp_path, [deed("wait_for_gate")])
    run = start(tmp_path, "plan", suite, "--run", 0)
    wait_for((tmp_path / "waiting").exists, 120)
    [sweep] = psutil.Process(run.process.pid).children()
    os.kill(run.process.pid, signal.SIGTERM)
    assert run.wait().status == 130 and not sweep.is_running() and run.run.info.exit_status == 130


def test_a_suite_for_a_chip_does_not_run_on_the_cpu(tmp_path, suite):
    book(tmp_path, [case("only")])
    run = launch(tmp_path, "plan", suite, "--soc", "910B", "--run", 0)
    assert run.status == 2 and "torch_npu does not load" in run.stderr


def test_shards_of_a_workbook_that_was_edited_between_them_are_not_a_whole(tmp_path, capsys):
    def gate_after(shard, cases):
        book(tmp_path, [case(f"case_{number}") for number in range(cases)])
        assert launch(tmp_path, *BOOK, "--shard", f"{shard}/2", "--out", f"out{shard}").status == 0
        return call(capsys, "report", *tmp_path.glob("out?"), "--gate", "all", "--out", tmp_path)

    assert gate_after(0, cases=2)[0] == 1
    status, output = gate_after(1, cases=3)
    assert status == 1 and "Its shards were given different cases" in output
    assert gate_after(1, cases=2)[0] == 0
