"""Measures the harness against its targets. Run it on a quiet machine.

The exit status is 1 if a measurement could not be made. A missed target is only printed.
"""

import argparse
import sys

from benchmarks.cost.measurements import FULL, MEASUREMENTS, QUICK
from benchmarks.cost.processes import Unmeasured
from benchmarks.cost.table import Line, machine, show


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.cost", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(MEASUREMENTS)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that the benchmark works")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in MEASUREMENTS]:
        parser.error(f"no measurement is called {unknown[0]}; choose from {', '.join(MEASUREMENTS)}")
    where, lines, status = machine(), [], 0
    for name in args.names or MEASUREMENTS:
        print(f"measuring {name}", file=sys.stderr)
        try:
            lines.extend(MEASUREMENTS[name](QUICK if args.quick else FULL))
        except Unmeasured as error:
            print(f"{name}: {error}", file=sys.stderr)
            lines.append(Line(name, "not measured", met=False))
            status = 1
    show(lines)
    print(f"Machine: {where}")
    if args.quick:
        print("The targets are not meant for these sizes.")
    return status


if __name__ == "__main__":
    sys.exit(main())
