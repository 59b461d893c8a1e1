"""`mc2_harness.run`, called as teams call it: from pytest, from a script and from a package."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import mc2_harness as mc2
from mc2_harness.cli import sweep
from mc2_harness.cli.parser import Parser
from mc2_harness.tools.python_run.function import flag_words
from mc2_harness.tools.python_run.process import FinishedRun
from tests.conformance.sources import RIGHT
from tests.launch.launches import wait_for
from tests.tool import launch, start

WRONG_ROWS = 7


@mc2.register("SumInATest")
class SumInATest(mc2.Operator):
    m: int = mc2.size()

    def inputs(self, rank):
        yield mc2.left("x1", (self.m, 32), "fp32")
        yield mc2.right("x2", (32, 8), "fp32")

    def golden(self, x, ops):
        return {"y": ops.all_reduce(ops.matmul(x.x1, x.x2))}

    def fused(self, x, kernels, group):
        total = x.x1 @ x.x2
        if self.m != WRONG_ROWS:
            dist.all_reduce(total, group=mc2.process_group(group.hcom))
        return {"y": total}


class Unregistered(SumInATest):
    pass


def state_of_this_process():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    settings = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    return handlers, settings, dict(os.environ), Path.cwd(), list(sys.path)


def test_a_caller_that_has_used_threads_gets_its_results_and_is_unchanged(tmp_path, monkeypatch):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda size: torch.rand(size, size) @ torch.rand(size, size), [512] * 8))
        monkeypatch.delattr(os, "fork")
        before = state_of_this_process()
        cases = [{"m": 33}, {"m": WRONG_ROWS}, {"m": 5, "world_size": 4, "case_name": "needs, 4"}]
        run = mc2.run(SumInATest, cases, world_size=2, scene="determin", fail_on_skip=True, out=tmp_path)
    assert state_of_this_process() == before
    statuses = {each.case_name: each.status for each in run.results}
    assert statuses == {"siat_m33": "PASS", "siat_m7": "FAIL", "needs, 4": "SKIP"}
    assert (run.exit_status, run.folder.parent) == (1, tmp_path / "runs") and "1 PASS" in run.output
    with pytest.raises(AssertionError, match=r"FAIL siat_m7: missing-rank.*\n +rerun: .*m=7.* --plugin "):
        run.assert_passed()

    passed, skipped = ([each for each in run.results if each.status == one] for one in ("PASS", "SKIP"))
    FinishedRun(passed, 0, run.folder, "").assert_passed()
    for results, status, message in (
        (passed + skipped, 0, "SKIP"),
        ([], 0, "0 result"),
        (passed, 130, "130"),
    ):
        with pytest.raises(AssertionError, match=message):
            FinishedRun(results, status, run.folder, "").assert_passed()


def test_a_bad_flag_raises_the_tools_line(tmp_path):
    with pytest.raises(ValueError, match=r"^unrecognized arguments: --no-such-flag=1"):
        mc2.run("aclnnMatmulAllReduce", no_such_flag=1, out=tmp_path)


def test_every_flag_has_a_keyword():
    parser = Parser()
    sweep.add_arguments(parser)
    for flag in (flag for flag in parser._option_string_actions if flag.startswith("--")):
        assert flag_words(flag[2:].replace("-", "_"), True) == [flag]


def test_values_become_words():
    assert flag_words("plugin", ["a.py", "b"]) == ["--plugin=a.py", "--plugin=b"]
    assert flag_words("num", (1, 3)) == ["--num", "1", "3"]
    assert flag_words("out", Path("-x")) == ["--out=-x"]
    assert flag_words("stress", 0) == ["--stress=0"]
    assert flag_words("mix", False) == flag_words("soc", None) == []


def test_what_a_new_process_could_not_load_is_refused():
    class Local(SumInATest):
        name = "Local"

    typed_in = type("TypedIn", (SumInATest,), {"name": "TypedIn", "__module__": "builtins"})
    for operator, message in {
        Unregistered: "not registered",
        Local: "inside a function",
        typed_in: "not defined in a file",
        int: "expected a subclass",
    }.items():
        with pytest.raises(ValueError, match=message):
            mc2.run(operator)


@pytest.mark.parametrize("cases", [[], [{}], {"m": 3}])
def test_cases_of_the_wrong_form_are_refused(cases):
    with pytest.raises(ValueError, match="a list of dicts"):
        mc2.run(SumInATest, cases)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.slow
def test_an_unguarded_call_in_a_script_runs_once(tmp_path):
    call = "run = mc2.run('Right', world_size=2, num=1, out='out')\nrun.assert_passed()\nprint('done')\n"
    write(tmp_path, {"mine.py": RIGHT + call, "op_class/__init__.py": "raise SystemExit('shadowed')"})
    assert launch(tmp_path, program="mine.py").status_and_output == (0, "done\n")
    assert len(list(tmp_path.glob("out/runs/2*"))) == 1


@pytest.mark.slow
def test_a_class_in_a_package_imports_what_its_caller_could(tmp_path):
    """The package is called `tests`, as a folder of this checkout is."""
    caller = """import sys
sys.path[:0] = ["src", "lib"]
import mc2_harness as mc2
from tests.ops import Right
mc2.run(Right, [{"m": 3, "dtype": "fp16"}], world_size=1, out="out").assert_passed()
"""
    files = {"src/tests/ops.py": f"import far\nfrom . import near\n{RIGHT}", "caller.py": caller}
    write(tmp_path, files | dict.fromkeys(("src/tests/__init__.py", "src/tests/near.py", "lib/far.py"), ""))
    assert launch(tmp_path, program="caller.py").status_and_output == (0, "")


@pytest.mark.slow
def test_an_interrupt_ends_the_run_and_reaches_the_caller(tmp_path):
    kernel = (
        "def npu_mm_all_reduce_base(*_, **__):\n    open('waiting', 'w')\n    __import__('time').sleep(600)"
    )
    caller = """import signal, mc2_harness as mc2
signal.signal(signal.SIGINT, signal.default_int_handler)
mc2.run("aclnnMatmulAllReduce", [{"m": 3}], world_size=1, kernels="waits.py", out="out")
"""
    write(tmp_path, {"waits.py": kernel, "caller.py": caller})
    started = start(tmp_path, program="caller.py")
    wait_for((tmp_path / "waiting").exists, 120)
    children = psutil.Process(started.process.pid).children(recursive=True)
    started.process.send_signal(signal.SIGINT)
    assert started.wait().stderr.endswith("KeyboardInterrupt\n")
    assert len(children) >= 3 and psutil.wait_procs(children, timeout=10)[1] == []
