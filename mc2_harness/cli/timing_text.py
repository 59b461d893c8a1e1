"""The flags of the performance scenes, and how timings read on a terminal."""

import argparse
import math

from mc2_harness.results.timing import SMALLEST_EFFECT, Change


def positive_number(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def add_smallest_effect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--smallest-effect",
        type=positive_number,
        default=100 * SMALLEST_EFFECT,
        metavar="PERCENT",
        help="the least change in time that counts (default: %(default)g)",
    )


def describe_change(change: Change) -> str:
    size = "" if change.verdict == "not compared" else f" ({change.ratio - 1:+.1%})"
    return f"{change.verdict}{size}" + (f": {change.note}" if change.note else "")
