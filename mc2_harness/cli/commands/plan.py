"""Divides a suite's tasks among groups of servers. Prints the groups, or runs one of them."""

import argparse
import json
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from mc2_harness.cli import flags
from mc2_harness.cli.terminal import warn
from mc2_harness.devices.choice import import_torch
from mc2_harness.errors import InputError
from mc2_harness.launch.processes import handling, interrupt
from mc2_harness.results.exit_status import NOTHING_RAN

MOST_GROUPS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", type=Path, metavar="SUITE.toml", help="workbooks, sheets, scenes and pieces, per chip")
    add("--soc", type=str.upper, help="one of the suite's chips (default: all)")
    add("--groups", type=flags.count, default=1, metavar="N", help="how many servers share it (default: 1)")
    add("--json", action="store_true", help="print JSON, which also has each group's commands")
    add("--run", nargs=argparse.REMAINDER, help="GROUP [FLAG ...]: run that group, from 0, with these flags")
    flags.add_plugin_flag(parser)


def on_refusal(words: Sequence[str], error: InputError) -> None:
    """A group that cannot start must not leave an earlier night as the latest run."""
    from mc2_harness.cli.refusal import record_refusal

    if "--run" in words:
        record_refusal(words, error)


def run(args: argparse.Namespace) -> int:
    try:
        return _deal(args)
    except InputError as error:
        on_refusal(args.command, error)
        raise


def _deal(args: argparse.Namespace) -> int:
    if not 1 <= args.groups <= MOST_GROUPS:
        raise InputError(f"--groups {args.groups}: expected 1 to {MOST_GROUPS}")
    if args.run is not None and (args.run or [""])[0] not in map(str, range(args.groups)):
        raise InputError(f"--run takes a group from 0 to {args.groups - 1} first; --groups goes before it")
    plans = _plans(args)
    if args.run:
        if len(plans) > 1:
            raise InputError(f"--run needs one chip: put --soc {' or '.join(plans)} before it")
        [groups] = plans.values()
        return _run_group(groups[int(args.run[0])]["commands"], args.run[1:])
    if args.json:
        print(json.dumps(plans, indent=2))
        return 0
    for chip, groups in plans.items():
        for number, group in enumerate(groups):
            print(f"{chip} group {number}: {group['cases']} cases, {group['cost_share']:.1%} of the cost")
            print("".join(f"  {task}\n" for task in group["tasks"]), end="")
    return 0


def _plans(args: argparse.Namespace) -> dict[str, list[dict[str, Any]]]:
    import_torch("cpu", "")
    from mc2_harness.op_interface.loading import load_operators
    from mc2_harness.tools.suites.suite import commands_of, dealt, plugins_of, read_suite, tasks_of

    suite, folder = read_suite(args.suite), args.suite.parent
    if args.soc and args.soc not in suite:
        raise InputError(f"{args.suite} has no chip {args.soc}. Its chips: {', '.join(suite)}")
    # With --soc, a sweep refuses to fall back to the cpu device.
    own_flags = ["--soc", args.soc] if args.soc else []
    own_flags += [word for plugin in args.plugin for word in ("--plugin", plugin)]
    plans, warn_once = {}, cache(warn)
    for chip in [args.soc] if args.soc else suite:
        operators = load_operators([*args.plugin, *plugins_of(suite[chip], folder)])
        for problem in operators.problems.values():
            warn_once(problem)
        tasks = tasks_of(chip, suite[chip], folder, operators, warn_once)
        groups = dealt(tasks, args.groups)
        plans[chip] = [
            {
                "tasks": [task.name for task in group],
                "cases": sum(task.cases for task in group),
                "cost_share": sum(task.cost for task in group) / sum(task.cost for task in tasks),
                "commands": [[*own_flags, *command] for command in commands],
            }
            for group, commands in zip(groups, commands_of(chip, groups), strict=True)
        ]
    return plans


def _run_sweep(words: Sequence[str]) -> int:
    """An interruption is passed on, and the sweep is given the time to close its record."""
    with (
        handling(signal.SIGTERM, interrupt),
        subprocess.Popen([sys.executable, sys.argv[0], *words]) as sweep,
    ):
        try:
            return sweep.wait()
        except KeyboardInterrupt:
            sweep.terminate()
            sweep.wait()
            raise


def _run_group(commands: Sequence[Sequence[str]], more_flags: Sequence[str]) -> int:
    if not commands:
        raise InputError("this group has no task: use fewer groups, or cut the operators into more pieces")
    if len(commands) > 1 and any(flag.startswith("--j") for flag in more_flags):
        raise InputError("each sweep would overwrite the --junit file: take it from mc2-test report --junit")
    statuses = []
    for number, command in enumerate(commands, 1):
        words = [*command, *more_flags]
        print(f"sweep {number} of {len(commands)}: mc2-test {shlex.join(words)}", flush=True)
        statuses.append(_run_sweep(words))
    failed = [f"sweep {number} gave {status}" for number, status in enumerate(statuses, 1) if status]
    print(f"{statuses.count(0)} of {len(statuses)} sweeps passed", *failed, sep="; ")
    return 1 if 1 in statuses else NOTHING_RAN if failed else 0
