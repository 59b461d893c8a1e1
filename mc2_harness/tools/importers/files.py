"""Tells what kind of file it is given, and gathers the rows of several files for each operator."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mc2_harness.cases.csv_book import is_csv
from mc2_harness.cases.names import IMPORT_NOTES, PRODUCTION_CALLS, PRODUCTION_US
from mc2_harness.cases.text_files import read_text
from mc2_harness.errors import InputError
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.points import Cells, case_name
from mc2_harness.tools.importers import atk, models, profiles
from mc2_harness.tools.importers.imported import Imported


class Sizes(NamedTuple):
    """What the user gives where a file has nothing."""

    world_size: int | None
    tp: int | None
    ep: int | None
    tokens: Sequence[int]


def import_file(path: Path, sizes: Sizes) -> tuple[list[Imported], str]:
    """Its cases, and what holds for all of them."""
    path = path / "config.json" if path.is_dir() else path
    if is_csv(path):
        return profiles.profiled_calls(path, sizes.world_size), profiles.ABOUT
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is neither a profile (.csv) nor JSON: {error}") from None
    if isinstance(content, dict) and "inputs" not in content:
        tp, ep = (size or sizes.world_size or 1 for size in (sizes.tp, sizes.ep))
        cases, about = list(models.model_layers(path, content, tp, ep, sizes.tokens)), models.ABOUT
        prefix = path.absolute().parent.name if path.stem == "config" else path.stem.removesuffix("_config")
    else:
        cases = list(atk.atk_cases(content if isinstance(content, list) else [content], sizes.world_size))
        about, prefix = atk.ABOUT, "atk"
    for case in cases:
        case.label = f"{prefix}_{case.label}"
    return cases, about


class Workbooks:
    def __init__(self) -> None:
        self.rows: dict[type[Operator], dict[str, Cells]] = defaultdict(dict)
        """By operator, and then by name."""
        self._profiled: dict[str, str] = {}

    def add(self, case: Imported) -> str:
        """Returns its name. A call that is in several profiles, as of several ranks, gets one row."""
        assert case.row is not None
        op, cells = case.row
        rows, key = self.rows[op], repr(case.row)
        stem = name = case_name(op, re.sub(r"\W+", "_", case.label).strip("_")[:100])
        if case.calls and key in self._profiled:
            name = self._profiled[key]
        else:
            number = 1
            while name in rows:
                name = f"{stem}_{(number := number + 1)}"
            rows[name] = {"case_name": name, **cells}
        if case.calls:
            self._profiled[key], row = name, rows[name]
            for column, value in (
                (PRODUCTION_CALLS, case.calls),
                (PRODUCTION_US, round(case.microseconds, 3)),
            ):
                row[column] = max(value, float(str(row.get(column) or 0))) or None
        rows[name].setdefault(IMPORT_NOTES, "; ".join(" ".join(note.split()) for note in case.notes)[:2000])
        return name
