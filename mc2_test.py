"""Runs workbooks of MC2 operator cases. See README.md, or --help."""

import sys

from mc2_harness.cli.main import main


def run() -> None:
    sys.exit(main(sys.argv[1:]))


if __name__ == "__main__":
    run()
