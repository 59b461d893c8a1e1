#!/usr/bin/env python3
"""Judges what the mc2_save scenes saved by the precision-2.0 standard, and writes a workbook."""

import argparse
import os
import sys
from pathlib import Path

# A checkout need not be installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
# The report needs no device, so a broken torch_npu must not stop it.
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"

from mc2_harness.cases.names import folder_name
from mc2_harness.errors import InputError
from mc2_harness.results.files import printable
from mc2_harness.tools.precision_report.report import examine, write_report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_path", type=Path, default=Path("bin_path"), help="default: bin_path")
    parser.add_argument("--result_path", type=Path, default=Path("test_result"), help="default: test_result")
    parser.add_argument("--label", help="write MC2_LABEL.xlsx in place of MC2.xlsx")
    parser.add_argument("--case", default="", help="case names, separated by commas; default: all")
    parser.add_argument("--pc", type=int, default=8, help="how many cases to read at once; default: 8")
    parser.add_argument("--yml_file", help="accepted and not read: the limits are built in")
    args = parser.parse_args()
    if args.pc < 1:
        parser.error("--pc must be at least 1")
    if args.yml_file:
        print(f"warning: {args.yml_file} is not read: the limits are built in", file=sys.stderr)
    path = args.result_path / (f"MC2_{folder_name(args.label)}.xlsx" if args.label else "MC2.xlsx")
    try:
        findings = examine(args.data_path, list(filter(None, args.case.split(","))), args.pc)
        write_report(findings, path)
    except InputError as error:
        parser.exit(2, f"error: {error}\n")
    failed = [each for each in findings if each.verdict == "ERROR"]
    for each in failed:
        print(printable(f"ERROR  {each.case_name}, rank {each.rank}: {each.reason}"))
    cases, bad = ({each.case_name for each in some} for some in (findings, failed))
    print(f"{len(cases - bad)} of {len(cases)} cases pass; the report is {path}")
    if any(each.device == "cpu" for each in findings):
        print("it holds results of the cpu device, which say nothing about an NPU")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
