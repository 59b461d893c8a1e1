"""The installed command, outside the checkout. Its dependencies are those of this environment."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.conformance.sources import RIGHT
from tests.doctor.outputs import archive_in, statuses_in
from tests.tool import ROOT, records_in, statuses

pytestmark = pytest.mark.slow

SOURCES = (
    "mc2_harness",
    "op_class",
    "mc2_test.py",
    "pytest_mc2.py",
    "pyproject.toml",
    "requirements.txt",
    "README.md",
)
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")
RIGHT_CASES = ("--op", "Right", "--set", "m=3,33", "--world_size", 2)
TEAMS_PROJECT = """
[project]
name = "team-ops"
version = "1"
entry-points."mc2_test.operators".team = "team_ops"
"""


def run(*words, **options):
    return subprocess.run(
        list(map(str, words)), check=True, text=True, stdout=subprocess.PIPE, **options
    ).stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The folder into which a wheel, built from a git URL, is installed."""
    tmp_path = tmp_path_factory.mktemp("install")
    if not shutil.which("git"):
        pytest.skip("needs git")
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    run("cp", "-r", *SOURCES, source, cwd=ROOT)
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (["init"], ["add", ".", ":!*.pyc"], ["commit", "-m", "All"]):
        run(*git, *words)
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, f"git+{source.as_uri()}")
    run(*PIP, "install", *OFFLINE, "--target", site, *tmp_path.glob("*.whl"))
    return site


def test_it_writes_workbooks_and_runs_them(site, tmp_path):
    user = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import op_class; print(op_class.__file__)", **user).startswith(
        str(site)
    )
    command = site / "bin" / "mc2-test"
    run(command, "init", **user)
    run(command, "--xlsx", "excel/aclnnMatmulAllReduce.xlsx", "--num", 1, 3, "--world_size", 2, **user)
    assert [record.status for record in records_in(tmp_path).values()] == ["PASS"] * 3
    run(command, "report", "--html", "report.html", **user)
    assert "aclnnMatmulAllReduce" in (tmp_path / "report.html").read_text()


def test_its_doctor_runs_every_step_but_the_one_that_needs_the_cpp_programs(site, tmp_path):
    user = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    output = run(site / "bin/mc2-test", "doctor", "aclnnMatmulReduceScatter", "--time-budget", 3000, **user)
    steps = statuses_in(output)
    assert steps.pop("aclnn") == "NOT RUN" and "cpp/make.sh" in output
    assert set(steps.values()) == {"OK"} and {"recovery", "dfx_graph", "compare"} < steps.keys()
    assert "says nothing about an NPU" in archive_in(tmp_path)["report.txt"]


def test_it_runs_a_plugin_file_from_the_command_line_and_from_python(site, tmp_path):
    user = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    call = """
if __name__ == "__main__":
    mc2.run(Right, [{"m": 5}], world_size=2, out="python").assert_passed()
    print(mc2.__file__)
"""
    (tmp_path / "my_ops.py").write_text(RIGHT + call)
    run(site / "bin/mc2-test", "--plugin", "my_ops.py", *RIGHT_CASES, **user)
    assert statuses(records_in(tmp_path)) == {"r_fp32_m3": "PASS", "r_fp32_m33": "PASS"}
    assert run(sys.executable, "my_ops.py", **user).startswith(str(site))
    assert statuses(records_in(tmp_path / "python")) == {"r_fp32_m5": "PASS"}


def test_it_finds_the_operators_of_an_installed_package(site, tmp_path):
    package, their_site, work = (tmp_path / name for name in ("package", "site", "work"))
    for folder in (package, work):
        folder.mkdir()
    (package / "team_ops.py").write_text(RIGHT)
    (package / "pyproject.toml").write_text(TEAMS_PROJECT)
    run(*PIP, "install", *OFFLINE, "--target", their_site, package)

    user = {"cwd": work, "env": os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{their_site}"}}
    run(site / "bin/mc2-test", *RIGHT_CASES, **user)
    assert statuses(records_in(work)) == {"r_fp32_m3": "PASS", "r_fp32_m33": "PASS"}
    assert run(site / "bin/mc2-test", "conform", "Right", "--scenes", "npu", **user).startswith("Right: ok")
