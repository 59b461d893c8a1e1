"""The flags of the performance scenes, and the regression gate's part in the exit status."""

import argparse
import math
from typing import TYPE_CHECKING

from mc2_harness.cli import flags
from mc2_harness.cli.main import NOTHING_RAN
from mc2_harness.cli.terminal import fail
from mc2_harness.cli.timing_text import count_changes, describe_case_change
from mc2_harness.errors import InputError
from mc2_harness.results.timing import SMALLEST_EFFECT, TIME_BUDGET_SECONDS, Change
from mc2_harness.scenes.table import Scene

if TYPE_CHECKING:
    from mc2_harness.results.store import Run

FLAGS = ("baseline", "time_budget", "smallest_effect")
NOTHING_TO_COMPARE = "nothing to compare: no case has valid timings of the same row in both runs"


def percentage(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive percentage, not {text}")
    return float(text)


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("scenes performance and one_hccl")
    budget = f"for sampling one case (default: {TIME_BUDGET_SECONDS:g})"
    group.add_argument("--time-budget", type=flags.seconds, metavar="SECONDS", help=budget)
    group.add_argument("--baseline", metavar="RUN", help="a case slower than in RUN gives exit status 1")
    add_smallest_effect(group)


def add_smallest_effect(parser: argparse._ActionsContainer) -> None:
    meaning = f"the least change in time that counts (default: {100 * SMALLEST_EFFECT:g})"
    parser.add_argument("--smallest-effect", type=percentage, metavar="PERCENT", help=meaning)


def smallest_effect(args: argparse.Namespace) -> float:
    return float(args.smallest_effect / 100) if args.smallest_effect else SMALLEST_EFFECT


def time_budget(args: argparse.Namespace) -> float:
    return float(args.time_budget or TIME_BUDGET_SECONDS)


def refuse_idle_flags(args: argparse.Namespace, scene: Scene) -> None:
    given = [name.replace("_", "-") for name in FLAGS if getattr(args, name) is not None]
    if given and scene.purpose != "performance":
        raise InputError(f"--{given[0]} needs the scene performance or one_hccl, not {scene.name}")
    if args.smallest_effect and args.baseline is None:
        raise InputError("--smallest-effect needs --baseline")


def read_baseline(args: argparse.Namespace, device: str, world_size: int) -> "Run | None":
    """Call it before the new run exists, while `latest` is still the earlier one."""
    from mc2_harness.results.regression import refuse_unlike
    from mc2_harness.results.store import load_run

    if args.baseline is None:
        return None
    baseline = load_run(args.baseline, args.out)
    if not any(record.valid_timing for record in baseline.records):
        raise InputError(f"--baseline {args.baseline}: that run has no valid timing")
    # The chip is known only once the workers are up.
    refuse_unlike(
        baseline.info, baseline.info.model_copy(update={"device": device, "world_size": world_size})
    )
    return baseline


def report_regressions(run: "Run", has_baseline: bool) -> int:
    """Prints how the run compares with its baseline, and returns the exit status that this calls for.

    A resumed run keeps the regressions that it has found, whether or not --baseline is given again.
    """
    unjudged = Change(verdict="not compared")
    changes = [(each, each.timing.change or unjudged) for each in run.records if each.timing]
    slower = [(record, change) for record, change in changes if change.verdict == "slower"]
    if has_baseline:
        print(
            f"against the baseline: {count_changes(change for _, change in changes) or 'no case was timed'}"
        )
    for record, change in slower:
        print(f"regression: {describe_case_change(record, change)}")
    if has_baseline and all(change.verdict == "not compared" for _, change in changes):
        fail(NOTHING_TO_COMPARE)
        return NOTHING_RAN
    return 1 if slower else 0
