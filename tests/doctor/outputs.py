"""Reads what the doctor prints and packs."""

import re
import tarfile
from typing import NamedTuple

# So that no cell of the table wraps.
WIDE = {"COLUMNS": "3000"}


class Row(NamedTuple):
    status: str
    steps: str
    problem: str
    cause: str
    advice: str


def statuses_in(output):
    lines = re.findall(r"^([A-Z ]{8})(\w+) +\d+ s", output, re.MULTILINE)
    return {name: status.strip() for status, name in lines}


def row_with(output, text):
    rows = [Row(*map(str.strip, line.split("│")[1:-1])) for line in output.splitlines() if line[:1] == "│"]
    [row] = [row for row in rows if text in row.problem]
    return row


def archive_in(folder):
    """Each member's text, by its name within the archive's one folder."""
    [path] = folder.glob("*.tar.gz")
    with tarfile.open(path) as archive:
        return {each.name.partition("/")[2]: archive.extractfile(each).read().decode() for each in archive}
