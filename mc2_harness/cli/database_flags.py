"""The flags that choose a database."""

import argparse
from pathlib import Path

from mc2_harness.errors import InputError


def add_database_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--db",
        metavar="URL",
        help="sqlite:///FILE or mysql://USER:PASSWORD@HOST:PORT/DATABASE "
        "(default: $MC2_DB_URL, else mc2_results.db in the output folder)",
    )
    parser.add_argument("--out", type=Path, default=Path(), metavar="DIR", help="the runs' output folder")


def not_a_url(word: str) -> str:
    """An argument type. A URL in the wrong place would be quoted in an error, password and all."""
    if "://" in word:
        raise InputError("give the database URL after --db")
    return word
