"""Puts faults into this device's kernels, and counts how many each verdict finds, and its false alarms."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from mc2_harness import __version__
from mc2_harness.cli import flags
from mc2_harness.cli.declarations import warn_of_problems
from mc2_harness.results.record import Status
from mc2_harness.verdict.thresholds import STANDARDS

if TYPE_CHECKING:
    from mc2_harness.tools.selftest.trials import Tally, Trial

DEFAULT_RANKS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="OP", help="default: every operator")
    add("--thorough", action="store_true", help="try every value of every option, four ranges, and M = 1")
    add("--sampled", action="store_true", help="judge by samples, as for large cases")
    add("--verbose", action="store_true", help="show every trial")
    flags.add_rank_flags(parser)
    flags.add_plugin_flag(parser)


def run(args: argparse.Namespace) -> int:
    config = flags.config_of(args)
    topology, operators = config.topology, config.operators
    from mc2_harness.engine.unused_kernels import refuse_unused_kernels
    from mc2_harness.engine.workers import open_ranks
    from mc2_harness.op_interface.layout import Layout
    from mc2_harness.op_interface.loading import operator_called
    from mc2_harness.tools.selftest.subjects import subjects
    from mc2_harness.tools.selftest.trials import Tally, run_trial, trials

    if topology.is_leader:
        warn_of_problems(operators, args.names)
    chosen = [operator_called(name, operators) for name in args.names or operators]
    ranks = topology.fixed_world_size or args.world_size or DEFAULT_RANKS
    with open_ranks(config, run_trial, {"version": __version__}) as cluster:
        if not topology.is_leader:
            return cluster.follow()
        if config.kernels:
            cluster.start_workers(ranks, Layout(ranks))
            refuse_unused_kernels(config, [op.name for op in chosen], cluster.worker_infos[0]["replaced"])
        tally = Tally()
        for op in chosen:
            before = tally.faults + tally.correct
            for operator, row in subjects(op, ranks, args.thorough, config.device == "cpu"):
                for trial in trials(cluster, operator, row, args.sampled, config.timeout):
                    _show(trial, args.verbose)
                    if trial.result.status is not Status.SKIP:
                        tally.add(trial)
            print(f"{op.name}: {tally.faults + tally.correct - before} trials", flush=True)
        _show_table(tally, f"{ranks} ranks on the {config.device} device")
        status = int(bool(tally.mistakes or (operators.problems and not args.names))) if tally.correct else 2
        cluster.finish(status)
        return status


def _show(trial: Trial, verbose: bool) -> None:
    result = trial.result
    if verbose or trial.mistake or result.status is Status.SKIP:
        verdict = ": ".join(filter(None, (result.status.value, result.fault, result.message)))
        subject = f"{trial.op} {trial.case_name}, a kernel that {trial.wrapper.description}"
        print(f"{trial.mistake or 'ok'}: {subject}: {verdict}", flush=True)


def _show_table(tally: Tally, where: str) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table("verdict", "faults caught", "named correctly", "misnamed", "false alarms", box=None)
    for judge in ("default", *STANDARDS):
        naming = (
            (f"{tally.named}/{tally.faults}", str(tally.mistakes["misnamed"]))
            if judge == "default"
            else ("-", "-")
        )
        table.add_row(
            judge,
            f"{tally.caught[judge]}/{tally.faults}",
            *naming,
            f"{tally.false_alarms[judge]}/{tally.correct}",
        )
    print(f"\n{where}")
    Console().print(table)
