"""`shrink` from its flags to its exit status. Imported once torch is."""

from pathlib import Path

from mc2_harness.cases.case import Case
from mc2_harness.cli.terminal import warn
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.memory import available_bytes, memory_shortage
from mc2_harness.engine.planning import plan_cases
from mc2_harness.engine.unused_kernels import refuse_unused_kernels
from mc2_harness.engine.workers import open_ranks
from mc2_harness.errors import InputError
from mc2_harness.launch.topology import Topology
from mc2_harness.op_interface.extras import entry_of
from mc2_harness.op_interface.operator import Operator
from mc2_harness.results.record import Status
from mc2_harness.tools.shrink import bug_report
from mc2_harness.tools.shrink.candidates import Candidates, OutOfTime, ShrinkRunner
from mc2_harness.tools.shrink.search import Search


def shrink(config: RunConfig, budget_seconds: float) -> int:
    topology = config.topology
    operator, row = _the_case(config)
    with open_ranks(config, ShrinkRunner(config)) as cluster:
        if not topology.is_leader:
            return cluster.follow()
        candidates = Candidates(cluster, config.timeout)
        result = candidates.start(operator, row, budget_seconds)
        refuse_unused_kernels(config, [operator.name], cluster.worker_infos[0]["replaced"])
        print(f"given:    {bug_report.describe(operator, result)}", flush=True)
        if result.status in (Status.PASS, Status.SKIP):
            raise InputError(
                f"case {row.origin.number} does not fail on the {config.device} device: nothing to shrink"
            )
        search = Search(row, operator, candidates.fails_alike)
        try:
            search.run()
        except OutOfTime:
            warn("the time budget ran out; shrink the new workbook to go on")
        print(
            f"smallest: {bug_report.describe(search.operator, candidates.failure)}",
            f"after {candidates.count} trials",
            sep="\n",
        )
        folder = bug_report.new_folder(config.out, row.name)
        print(f"wrote {bug_report.write_row(folder, search.operator, search.row)}", flush=True)
        _write_script(folder, search, candidates, topology, config)
        return 0


def _the_case(config: RunConfig) -> tuple[Operator, Case]:
    tell = warn if config.topology.is_server_head else lambda _: None
    cases = plan_cases(config.chosen_cases(tell), config, tell).cases
    if len(cases) > 1:
        raise InputError(f"shrink takes one case, not {len(cases)}: choose it with --cases N or -k NAME")
    [case] = cases
    if case.early_result or case.operator is None:
        raise InputError(f"this case cannot run: {case.early_result and case.early_result.message}")
    return case.operator, case.given


def _write_script(
    folder: Path, search: Search, candidates: Candidates, topology: Topology, config: RunConfig
) -> None:
    operator, cluster = search.operator, candidates.cluster
    ranks = operator.ranks * operator.subgroups
    local_ranks = topology.local_size(ranks)
    if config.device == "cpu" and entry_of(operator) not in ["", *cluster.worker_infos[0]["replaced"]]:
        return warn("no script is written: the kernel is the cpu device's own, which needs this tool")
    if local_ranks < ranks:
        return warn("no script is written: the smallest case needs several servers")
    if shortage := memory_shortage(operator, config, True, available_bytes()):
        return warn(f"no script is written: {shortage}")
    outcome = candidates.run(operator, search.row, config.timeout, recording=str(folder.absolute()))
    cluster.stop_workers()
    if len(list(folder.glob("rank*.pt"))) < ranks:
        return warn(f"no script is written, since the kernel was not reached: {outcome.message}")
    script = bug_report.write_script(folder, operator, candidates.failure, config)
    if lost := sorted({name for names in outcome.results for name in names or ()}):
        warn(f"the script does not check {', '.join(lost)}, which the kernel did not return directly")
    if bug_report.reproduces(script):
        return print(f"wrote {script}, which reproduces it")
    print(f"wrote {script}")
    return warn("the script did not show the fault when it was tried, so report the workbook instead")
