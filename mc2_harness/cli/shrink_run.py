"""`shrink` from its flags to its exit status. Imported once torch is."""

import argparse
from pathlib import Path

from mc2_harness.cases.case import Case
from mc2_harness.cli import flags
from mc2_harness.cli.sweep_run import plan_cases
from mc2_harness.cli.terminal import warn
from mc2_harness.engine.memory import available_bytes, memory_objection
from mc2_harness.engine.workers import open_ranks
from mc2_harness.errors import InputError
from mc2_harness.launch.topology import Topology
from mc2_harness.op_interface.loading import Operators, load_operators
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.points import label_of
from mc2_harness.results.files import printable
from mc2_harness.results.record import Result, Status
from mc2_harness.scenes.settings import Settings
from mc2_harness.tools.shrink import bug_report
from mc2_harness.tools.shrink.candidates import Candidates, OutOfTime, handle_task
from mc2_harness.tools.shrink.search import Search


def shrink(args: argparse.Namespace, topology: Topology, settings: Settings) -> int:
    operators = load_operators()
    operator, row = _the_case(args, topology, settings, operators)
    with open_ranks(topology, settings, operators, handle_task) as cluster:
        if not topology.is_leader:
            return cluster.follow()
        candidates = Candidates(cluster, settings.timeout)
        result = candidates.start(operator, row, args.time_budget)
        print(f"given:    {_describe(operator, result)}", flush=True)
        if result.status in (Status.PASS, Status.SKIP):
            raise InputError(
                f"case {row.origin.number} does not fail on the {settings.device} device: nothing to shrink"
            )
        search = Search(row, operator, candidates.fails_alike)
        try:
            search.run()
        except OutOfTime:
            warn("the time budget ran out; shrink the new workbook to go on")
        print(f"smallest: {_describe(search.operator, candidates.failure)}\nafter {candidates.count} trials")
        folder = bug_report.new_folder(settings.out, row.name)
        print(f"wrote {bug_report.write_row(folder, search.operator, search.row)}", flush=True)
        _write_script(folder, search, candidates, topology, settings)
        return 0


def _the_case(
    args: argparse.Namespace, topology: Topology, settings: Settings, operators: Operators
) -> tuple[Operator, Case]:
    cases, _ = plan_cases(args, topology, settings, operators, flags.books_of(args, topology))
    if len(cases) > 1:
        raise InputError(f"shrink takes one case, not {len(cases)}: choose it with --cases N")
    [case] = cases
    if case.early_result or case.operator is None:
        raise InputError(f"this case cannot run: {case.early_result and case.early_result.message}")
    return case.operator, case.row


def _write_script(
    folder: Path, search: Search, candidates: Candidates, topology: Topology, settings: Settings
) -> None:
    operator, cluster = search.operator, candidates.cluster
    local_ranks = topology.local_size(operator.ranks)
    if settings.device == "cpu" and operator.entry not in ["", *cluster.worker_infos[0]["replaced"]]:
        return warn("no script is written: the kernel is the cpu device's own, which needs this tool")
    if local_ranks < operator.ranks:
        return warn("no script is written: the smallest case needs several servers")
    if objection := memory_objection(operator, local_ranks, True, available_bytes()):
        return warn(f"no script is written: {objection}")
    outcome = candidates.run(operator, search.row, settings.timeout, recording=str(folder))
    cluster.stop_workers()
    if len(list(folder.glob("rank*.pt"))) < operator.ranks:
        return warn(f"no script is written, since the kernel was not reached: {outcome.message}")
    script = bug_report.write_script(folder, operator, candidates.failure, settings)
    if lost := sorted({name for names in outcome.results for name in names or ()}):
        warn(f"the script does not check {', '.join(lost)}, which the kernel did not return as such")
    if bug_report.reproduces(script):
        return print(f"wrote {script}, which reproduces it")
    print(f"wrote {script}")
    return warn("the script did not show the fault when it was tried, so report the workbook in its place")


def _describe(operator: Operator, result: Result) -> str:
    finding = ": ".join(filter(None, (result.status.value, result.fault, result.message)))
    return printable(f"{label_of(type(operator), operator.point())} on {operator.ranks} rank(s)  {finding}")
