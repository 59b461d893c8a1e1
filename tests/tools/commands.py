"""Runs the command line: in this process when it starts no rank, and as a program when it does."""

import subprocess
import sys

from mc2_harness.cli.main import main
from op_class.registry import operators
from tests.commands import ROOT
from tests.sweeps.runs import sweep

OPERATORS = operators()
ALL_REDUCE = OPERATORS["aclnnMatmulAllReduce"]


def call(capsys, *words):
    """The exit status, and all that it printed."""
    status = main(list(map(str, words)), operators="op_class")
    return status, "".join(capsys.readouterr())


def launch(folder, *words, program=None, env=None):
    if not (program or env):
        run = sweep(folder, *words)
        return run.status, run.stdout + run.stderr
    command = [sys.executable, program or ROOT / "mc2_test.py", *map(str, words)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=folder, env=env, timeout=600, **output)
    return done.returncode, done.stdout
