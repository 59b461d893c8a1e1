"""Rewrites this checkout's workbooks, where they changed, and docs/operators.md from the declarations."""

import argparse
import sys
from pathlib import Path

# A checkout need not be installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from mc2_harness.op_interface.loading import load_operators, operator_called
from mc2_harness.tools.catalogue.page import manual_page
from mc2_harness.tools.generate.shipped import shipped_workbooks

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="OP", help="only these operators' workbooks")
    names = parser.parse_args().names
    operators = load_operators()
    chosen = {name: operator_called(name, operators) for name in names or operators}
    for workbook in shipped_workbooks(chosen, ROOT):
        if not workbook.is_current():
            workbook.write()
            print(f"wrote {workbook.path.relative_to(ROOT)}")
    (ROOT / "docs/operators.md").write_text(manual_page(operators), "utf-8")


if __name__ == "__main__":
    main()
