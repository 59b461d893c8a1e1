"""Runs the command line: in this process when it starts no rank, and as a program when it does."""

import subprocess
import sys

from mc2_harness.cli.main import main
from op_class.registry import operators
from tests.commands import ROOT

OPERATORS = operators()
ALL_REDUCE = OPERATORS["aclnnMatmulAllReduce"]


def call(capsys, *words):
    """The exit status, and all that it printed."""
    status = main(list(map(str, words)), operators="op_class")
    return status, "".join(capsys.readouterr())


def launch(folder, *words, program=ROOT / "mc2_test.py", env=None):
    command = [sys.executable, program, *map(str, words)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=folder, env=env, timeout=600, **output)
    return done.returncode, done.stdout
