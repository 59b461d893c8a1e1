"""Runs the tool as a user does."""

import subprocess
import sys
from pathlib import Path

from mc2_harness.results.store import load_run

ROOT = Path(__file__).parent.parent


def mc2_test(*words, cwd, env=None):
    command = [sys.executable, str(ROOT / "mc2_test.py"), *map(str, words)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900, check=False)


def records_in(folder):
    """Those of the latest run, by case name."""
    return {record.case_name: record for record in load_run(folder).records}
