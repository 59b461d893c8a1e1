"""MC2.csv: the cases that the last mc2_save run gave to the kernel."""

import csv
import re
from pathlib import Path

import torch

from mc2_harness.results.csv_rows import FORMULA_STARTS, csv_line
from mc2_harness.results.files import replace_file
from mc2_harness.scenes.saved.folder import CaseFolder

CASE_LIST = "MC2.csv"
_HEADER = ("testcase_name", "bin_name", "output_dtypes", "stc_outputs", "input_data_ranges")
_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


def list_case(folder: CaseFolder, dtype: torch.dtype, out: Path, evidence: Path | None) -> None:
    """Adds to the run's own copy, which is what tells this run's rows from an earlier one's."""
    assert evidence is not None
    own_copy = evidence.parent.with_name(CASE_LIST)
    ranks, dtype_name = folder.case.group.size, str(dtype).removeprefix("torch.")
    dtypes, outputs = f"'{dtype_name}'," * ranks, "()," * ranks
    row = (
        folder.case.operator.case_name,
        folder.bin_name,
        f"({dtypes})",
        f"({outputs})",
        f"({folder.form.ranges})",
    )
    content = own_copy.read_bytes() if own_copy.exists() else csv_line(_HEADER).encode("utf-8-sig")
    for path in (own_copy, out / CASE_LIST):
        replace_file(path, content + csv_line(row).encode())


def listed_cases(path: Path) -> dict[str, list[torch.dtype]]:
    """Each case's output dtype on each rank."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        rows = [row for row in csv.reader(file) if len(row) > 2 and row[0] != _HEADER[0]]
    return {
        _unescaped(row[0]): [_DTYPES[name] for name in re.findall("|".join(_DTYPES), row[2])] for row in rows
    }


def _unescaped(cell: str) -> str:
    """Without the apostrophe that keeps a name from being a formula."""
    return cell.removeprefix("'") if cell[1:].lstrip().startswith(FORMULA_STARTS) else cell
