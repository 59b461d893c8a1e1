"""Reads flags back from a run's command line."""

import argparse
from collections.abc import Sequence
from pathlib import PurePath

from mc2_harness.results.record import RunInfo

_CHECK_FLAGS = (
    "stress",
    "weight_same",
    "kernels",
    "ep",
    "tp",
    "data",
    "subgroups",
    "arithmetic",
    "seed",
    "repeat",
)


def flags_given(info: RunInfo, names: Sequence[str]) -> dict[str, list[str]]:
    """The words after each of these flags that the run was given."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in names:
        parser.add_argument(f"--{name}", nargs="*", default=argparse.SUPPRESS)
    return vars(parser.parse_known_args(info.command)[0])


def checks_of(info: RunInfo) -> str:
    """The flags that change what a run checks. A pass without one does not answer for a failure with it."""
    given = flags_given(info, _CHECK_FLAGS) | ({"standard": [info.standard]} if info.standard else {})
    # A --kernels file has another folder on each server.
    return " ".join(PurePath(word).name for name in sorted(given) for word in (f"--{name}", *given[name]))
