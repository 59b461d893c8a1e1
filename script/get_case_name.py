#!/usr/bin/env python3
"""Prints the case_name of one case of a workbook."""

import argparse
import sys
from pathlib import Path

# A checkout need not be installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from mc2_harness.cases.columns import ColumnError, RowError
from mc2_harness.cases.workbook import read_rows
from mc2_harness.errors import InputError


def case_name(workbook: Path, sheet: str, number: int) -> str:
    (row,) = read_rows(workbook, sheet, number, number)
    if problem := row.problems.get("case_name"):
        raise RowError.at(row, ColumnError("case_name", problem))
    return row.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("xlsx", metavar="XLSX", type=Path, help="the workbook")
    parser.add_argument("sheet", metavar="SHEET", help="the sheet's name")
    parser.add_argument("number", metavar="N", type=int, help="the case's number, as for --num")
    args = parser.parse_args()
    try:
        print(case_name(args.xlsx, args.sheet, args.number))
    except InputError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
