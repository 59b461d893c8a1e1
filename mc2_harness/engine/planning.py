"""Gives a run's cases their ranks, and finds those that cannot run, before any rank starts."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from mc2_harness.cases.arithmetic import FP32_RANK_SUM
from mc2_harness.cases.case import Case
from mc2_harness.engine.config import RunConfig, Warn
from mc2_harness.engine.memory import available_bytes, memory_shortage
from mc2_harness.engine.planned import Planned, largest_world_size, parse, place
from mc2_harness.engine.shards import shard_of
from mc2_harness.errors import InputError
from mc2_harness.launch.topology import MOST_RANKS
from mc2_harness.op_interface.layout import Layout
from mc2_harness.op_interface.loading import Operators, operator_called
from mc2_harness.results.record import Result, Status


class Plan(NamedTuple):
    cases: list[Planned]
    """This run's own."""
    all_shards: Sequence[Case]
    world_size: int


def plan_cases(given: Sequence[Case], config: RunConfig, warn: Warn) -> Plan:
    given = [case.with_overrides(config.overrides) for case in given]
    cases = _parse_all(given, config.operators, warn)
    world_size = _world_size(cases, config, warn)
    if config.shard:
        cases = shard_of(cases, *config.shard)
        if not cases:
            count = config.shard[1]
            warn(f"this shard is empty: {len(given)} case(s) cannot fill {count} shards. Use fewer shards")
    available, checks_cells = available_bytes(), config.scene.checks_cells
    full_truth = bool(config.standard) or config.scene.reads_files
    for case in cases:
        place(case, world_size, config.ep, config.tp, checks_cells)
        if case.operator and not case.early_result:
            problem = memory_shortage(case.operator, config, full_truth, available)
            if case.operator.subgroups > 1 and "subgroups" not in config.scene.settings:
                problem = f"the scene {config.scene.name} cannot run subgroups"
            if FP32_RANK_SUM in case.operator.arithmetic and config.scene.reads_files:
                problem = (
                    f"the scene {config.scene.name} cannot check {FP32_RANK_SUM}, which needs more calls"
                )
            if problem:
                message = f"{case.given.origin.locate()}: {problem}"
                case.early_result = Result(status=Status.ERROR, message=message)
    return Plan(cases, given, world_size)


def _parse_all(given: Sequence[Case], operators: Operators, warn: Warn) -> list[Planned]:
    """A broken plug-in costs only the cases of its own operators."""
    problems = {case.op: problem for case in given if (problem := operators.problem_of(case.op))}
    if all(case.op in problems for case in given):
        raise InputError(problems[given[0].op])
    for problem in operators.problems.values():
        if problem not in problems.values():
            warn(problem)
    return [
        Planned(case, early_result=Result(status=Status.ERROR, message=problems[case.op]))
        if case.op in problems
        else parse(operator_called(case.op, operators), case)
        for case in given
    ]


def _world_size(cases: Sequence[Planned], config: RunConfig, warn: Warn) -> int:
    world_size = config.ranks_asked_for or largest_world_size(cases)
    if config.world_size not in (None, world_size):
        warn(f"--world_size {config.world_size} is ignored: this launch has {world_size} ranks")
    if world_size > MOST_RANKS:
        raise InputError(f"{world_size} ranks are past the limit of {MOST_RANKS}")
    group_size, spare = divmod(world_size, config.subgroups or 1)
    if spare:
        raise InputError(f"{world_size} ranks do not split into {config.subgroups} equal subgroups")
    if config.ep * config.tp not in (0, group_size):
        raise InputError(f"--ep {config.ep} times --tp {config.tp} must be the world size, {group_size}")
    if bool(config.ep) != bool(config.tp):
        warn("--ep and --tp must be given together, so the one given is ignored")
    return world_size


def by_layout(cases: Sequence[Planned], mix: bool) -> dict[Layout, list[Planned]]:
    """Workers restart between layouts, because the MC2 operators of a 910B must share one communicator."""
    runnable = [case for case in cases if not case.early_result]
    if mix:
        random.Random(0).shuffle(runnable)
    groups: dict[Layout, list[Planned]] = {}
    for case in runnable:
        assert case.layout is not None
        groups.setdefault(case.layout, []).append(case)
    return groups
