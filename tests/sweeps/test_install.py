"""The installed command, outside the checkout. Its dependencies are those of this environment."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.tool import ROOT, records_in

pytestmark = pytest.mark.slow

SOURCES = ("mc2_harness", "op_class", "mc2_test.py", "pyproject.toml", "requirements.txt", "README.md")
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


def run(*words, **options):
    return subprocess.run(
        list(map(str, words)), check=True, text=True, stdout=subprocess.PIPE, **options
    ).stdout


def test_a_wheel_built_from_a_git_url_writes_workbooks_and_runs_them(tmp_path):
    if not shutil.which("git"):
        pytest.skip("needs git")
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    for folder in (source, work):
        folder.mkdir()
    run("cp", "-r", *SOURCES, source, cwd=ROOT)
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (["init"], ["add", ".", ":!*.pyc"], ["commit", "-m", "All"]):
        run(*git, *words)
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, f"git+{source.as_uri()}")
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, *tmp_path.glob("*.whl"))

    user = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import op_class; print(op_class.__file__)", **user).startswith(
        str(site)
    )
    command = site / "bin" / "mc2-test"
    run(command, "init", **user)
    run(command, "--xlsx", "excel/aclnnMatmulAllReduce.xlsx", "--num", 1, 3, "--world_size", 2, **user)
    assert [record.status for record in records_in(work).values()] == ["PASS"] * 3
    run(command, "report", "--html", "report.html", **user)
    assert "aclnnMatmulAllReduce" in (work / "report.html").read_text()
