"""Rows on their way into a CSV file."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from mc2_harness.results.record import CaseRecord

FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Rows:
    """What one case adds to one file. Numbers go in as numbers: text that starts with a sign is escaped."""

    file: str
    rows: Sequence[Sequence[object]]
    # Written when the file is new.
    header: Sequence[str] = ()
    line_end: str = "\r\n"


# Takes a record that is not a SKIP, and the tag that follows the operator in a file's name: "_cpu" or "".
RowSource = Callable[[CaseRecord, str], Iterator[Rows]]


def csv_line(cells: Sequence[object], line_end: str = "\r\n") -> str:
    """One row, in which no text can become a formula."""
    line = io.StringIO()
    # The writer quotes only the line breaks that its own line end holds, so it keeps the default one.
    csv.writer(line).writerow(_as_text(cell) if isinstance(cell, str) else cell for cell in cells)
    return line.getvalue().removesuffix("\r\n") + line_end


def _as_text(text: str) -> str:
    text = text.replace("\0", "")
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
