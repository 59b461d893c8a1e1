"""Stores results in a database: the same as `mc2-test upload`."""

import sys

from mc2_harness.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["upload", *sys.argv[1:]]))
