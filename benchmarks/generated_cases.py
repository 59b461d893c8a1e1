"""Runs generated cases of each operator on the cpu device. Target: all pass."""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from mc2_harness.cases.writer import write_workbook
from mc2_harness.op_interface.loading import load_operators, operator_called
from mc2_harness.results.record import Status
from mc2_harness.results.store import load_run
from mc2_harness.tools.generate.draws import generate
from mc2_harness.tools.generate.scope import Scope

ENTRY = Path(__file__).resolve().parents[1] / "mc2_test.py"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="OP", help="default: all")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--budget", type=float, default=1, metavar="MB")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--world_size", type=int, default=2, help="for rows that do not fix their ranks")
    parser.add_argument("--plugin", help="a file with operators, and with their kernels")
    args = parser.parse_args()
    operators = load_operators([args.plugin] if args.plugin else [])
    names = args.names or list(operators)
    with tempfile.TemporaryDirectory() as out:
        for name in names:
            op = operator_called(name, operators)
            cases = generate(op, args.count, Scope(args.budget), args.seed)
            for case in cases:
                if not case.get("ep_size"):
                    case["world_size"] = case["world_size"] or args.world_size
            write_workbook(Path(out, f"{name}.xlsx"), {"Sheet1": cases}, op)
        flags = ["--xlsx", out, "--device", "cpu", "--out", out, "--fail-on-skip"]
        flags += ["--plugin", args.plugin, "--kernels", args.plugin] if args.plugin else []
        status = subprocess.call([sys.executable, ENTRY, *flags], stdout=subprocess.DEVNULL)
        records = load_run("latest", Path(out)).records
    for record in records:
        if record.status is not Status.PASS:
            print(record.status.value, record.op, record.case_number, record.case_name, record.message)
    passed = Counter(record.op for record in records if record.status is Status.PASS)
    print("\n".join(f"{name}: {passed[name]} of {args.count} pass" for name in names))
    return status


if __name__ == "__main__":
    sys.exit(main())
