"""Runs `link` and reads what it leaves."""

import csv
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENTRY = ROOT / "mc2_test.py"
PATIENCE = 150


@dataclass
class Ran:
    status: int
    text: str
    out: Path

    def rows(self, **wanted):
        [path] = self.out.glob("link/*/link.csv")
        rows = csv.DictReader(path.read_text().splitlines())
        return [row for row in rows if all(row[column] == str(value) for column, value in wanted.items())]


def start(command, out, environment=None):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([*map(str, command), "--out", str(out)], env=environment, text=True, **pipes)


def finish(process, out):
    try:
        text = process.communicate(timeout=PATIENCE)[0]
    finally:
        process.kill()
    return Ran(process.returncode, text, out)


def drive(folder, **runs):
    """Each run is its flags, followed by faults: the name of a function in driver.py, and its arguments."""
    command = [sys.executable, "-m", "tests.link.driver", json.dumps(runs)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output(command, cwd=folder, env=environment, text=True, timeout=PATIENCE)
    return {
        name: Ran(status, text, folder / name) for name, status, text in map(json.loads, printed.splitlines())
    }
