"""Runs `link` and reads what it leaves."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path

from tests.tool import ROOT, launch


@dataclass
class Ran:
    status: int
    text: str
    out: Path

    def rows(self, **wanted):
        [path] = self.out.glob("link/*/link.csv")
        rows = csv.DictReader(path.read_text().splitlines())
        return [row for row in rows if all(row[column] == str(value) for column, value in wanted.items())]


def ran_of(started):
    return Ran(*started.wait().status_and_output, started.out)


def drive(folder, **runs):
    """Each run is its flags, followed by faults: the name of a function in driver.py, and its arguments."""
    driven = launch(folder, json.dumps(runs), program=ROOT / "tests/link/driver.py", PYTHONPATH=str(ROOT))
    assert driven.status == 0
    printed = driven.stdout
    return {
        name: Ran(status, text, folder / name) for name, status, text in map(json.loads, printed.splitlines())
    }
