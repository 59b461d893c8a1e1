"""A sweep from its flags to its exit status. Imported once torch is."""

import argparse
import hashlib
import os
import platform
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from mc2_harness import __version__
from mc2_harness.cli import performance
from mc2_harness.cli.console import Report
from mc2_harness.cli.main import INTERRUPTED, NOTHING_RAN
from mc2_harness.cli.terminal import warn
from mc2_harness.devices.choice import sign_of_ascend
from mc2_harness.engine import plan
from mc2_harness.engine.books import Books
from mc2_harness.engine.memory import available_bytes, memory_objection
from mc2_harness.engine.plan import Planned
from mc2_harness.engine.run_case import run_case
from mc2_harness.engine.shards import shard_of
from mc2_harness.engine.sweep import Sweep
from mc2_harness.engine.workers import Worker, open_ranks
from mc2_harness.errors import InputError
from mc2_harness.launch.channel import Json
from mc2_harness.launch.topology import MOST_RANKS, Topology
from mc2_harness.op_interface.extras import class_extras_of
from mc2_harness.op_interface.loading import Operators, load_operators
from mc2_harness.results.csv_files import CsvFiles
from mc2_harness.results.junit import junit_of_run
from mc2_harness.results.record import Purpose, Result, RunInfo, Status
from mc2_harness.results.store import RowKey, RunWriter, exit_status, load_run
from mc2_harness.scenes.dfx.leader import DfxSweep, handle_dfx_task
from mc2_harness.scenes.performance.leader import PerformanceSweep
from mc2_harness.scenes.performance.ranks import PerformanceTasks
from mc2_harness.scenes.settings import Settings

# These change what a case means, so servers must agree on them, a rerun repeats them, and so must --resume.
_CASE_FLAGS = ("scene", "standard", "stress", "weight_same", "ep", "tp")


def sweep(args: argparse.Namespace, topology: Topology, settings: Settings, books: Books) -> int:
    operators = load_operators()
    cases, world_size = plan_cases(args, topology, settings, operators, books) if books else ([], 0)
    purpose = settings.scene.purpose
    handle = _handler(purpose)
    with open_ranks(topology, settings, operators, handle, _agreement(args, settings, cases)) as cluster:
        if not topology.is_leader:
            return cluster.follow()
        baseline = performance.read_baseline(args, settings.device, world_size)
        with (
            _open_run(args, topology, settings, operators, world_size) as run,
            junit_of_run(run.folder, args.junit),
        ):
            repro = partial(_repro, args, settings, world_size)
            if run.resumed:
                run.follow_rows({_key(case): (case.row.name, repro(case)) for case in cases})
            failed_too = args.resume == "failed"
            pending = [
                case
                for case in cases
                if run.is_pending(*_key(case), case.row.fingerprint, case.world_size, failed_too)
            ]
            with Report(run, settings, len(pending), len(cases)) as report:
                job = Sweep(cluster, run, settings, repro)
                if purpose == "dfx":
                    job = DfxSweep(cluster, run, settings, repro, several_servers=topology.server_num > 1)
                elif purpose == "performance":
                    budget, effect = performance.time_budget(args), performance.smallest_effect(args)
                    job = PerformanceSweep(
                        cluster, run, settings, repro, baseline, effect, budget, len(cases)
                    )
                for record in job.records(pending, mix=bool(args.mix) or len(args.xlsx) > 1):
                    report.add(record)
            status = exit_status(run.counts, args.fail_on_skip)
            if purpose == "performance":
                gate = performance.report_regressions(load_run(run.folder), baseline is not None)
                status = status or gate
            run.finish(status)
        cluster.finish(status)
        return status


def _handler(purpose: Purpose) -> Callable[[Worker, Json], Json]:
    """What a worker does with a task."""
    if purpose == "performance":
        return PerformanceTasks()
    return handle_dfx_task if purpose == "dfx" else run_case


def _agreement(args: argparse.Namespace, settings: Settings, cases: Sequence[Planned]) -> dict[str, Json]:
    """What all servers must have in common. Paths are not: each server keeps its files where it likes."""
    shared = (*_CASE_FLAGS, "sheet", "cases", "shard", "timeout", "mix", "resume", "fail_on_skip", "soc")
    agreement: dict[str, Json] = {"version": __version__, "device": settings.device}
    agreement |= {f"--{name}": getattr(args, name) for name in shared}
    agreement["the content of --kernels"] = args.kernels and _kernels_digest(args)
    if cases:
        agreement["cases"] = fingerprints = defaultdict[str, str](str)
        for case in cases:  # two workbooks may be of one operator
            fingerprints[f"{case.op.name} case {case.row.origin.number}"] += case.row.fingerprint
    return agreement


def plan_cases(
    args: argparse.Namespace, topology: Topology, settings: Settings, operators: Operators, books: Books
) -> tuple[list[Planned], int]:
    cases = plan.cases_in(books, operators)
    for warning in books.warnings(operators):
        warn(warning)
    world_size = _ranks_asked_for(args, topology) or plan.largest_world_size(cases)
    if args.world_size not in (None, world_size):
        warn(f"--world_size {args.world_size} is ignored: this launch has {world_size} ranks")
    if world_size > MOST_RANKS:
        raise InputError(f"{world_size} ranks are past the limit of {MOST_RANKS}")
    if args.ep * args.tp not in (0, world_size):
        raise InputError(f"--ep {args.ep} times --tp {args.tp} must be the world size, {world_size}")
    if bool(args.ep) != bool(args.tp):
        warn("--ep and --tp count only together, so the one given is ignored")
    if args.shard:
        whole, cases = len(cases), shard_of(cases, *args.shard)
        if not cases:
            warn(f"this shard is empty: {whole} case(s) cannot fill {args.shard[1]} shards. Use fewer shards")
    available, full_truth = available_bytes(), bool(args.standard) or settings.scene.reads_files
    for case in cases:
        plan.place(case, world_size, args.ep, args.tp, checks_cells=settings.scene.purpose != "dfx")
        if case.operator and not case.early_result:
            local_ranks = topology.local_size(case.world_size)
            if objection := memory_objection(case.operator, local_ranks, full_truth, available):
                case.early_result = Result(
                    status=Status.ERROR, message=f"{case.row.origin.locate()}: {objection}"
                )
    return cases, world_size


def _ranks_asked_for(args: argparse.Namespace, topology: Topology) -> int:
    """0 leaves it to the rows."""
    return int(topology.fixed_world_size or args.world_size or args.ep * args.tp)


@contextmanager
def _open_run(
    args: argparse.Namespace, topology: Topology, settings: Settings, operators: Operators, world_size: int
) -> Iterator[RunWriter]:
    chosen = [getattr(args, name) for name in (*_CASE_FLAGS, "xlsx", "sheet", "cases", "shard", "kernels")]
    info = RunInfo(
        command=["mc2-test", *args.argv],
        identity=_digest([settings.device, _ranks_asked_for(args, topology), *chosen]),
        host=platform.node(),
        scene=settings.scene.name,
        standard=settings.standard,
        device=settings.device,
        world_size=world_size,
        shard=args.shard,
        environment={name: value for name, value in os.environ.items() if name.startswith("HCCL_")},
    )
    stems = {name: stem for name, op in operators.items() if (stem := class_extras_of(op).result_stem)}
    csv_files = CsvFiles(args.out, cpu_apart=sign_of_ascend(args.soc) is not None, legacy_stems=stems)
    run = (RunWriter.resume if args.resume else RunWriter.create)(args.out, info, csv_files)
    if args.resume and not run.resumed:
        warn(
            f"no earlier run of this command in {args.out / 'runs'} can be resumed, so this one starts afresh"
        )
    with run:
        run.update(world_size=world_size)
        run.note_versions({"mc2_test": __version__, "python": platform.python_version()})
        if args.kernels:
            run.note_versions({"kernels": _kernels_digest(args)})
        try:
            yield run
        except (InputError, KeyboardInterrupt) as error:
            with suppress(InputError):  # the disk may be the cause
                run.update(exit_status=NOTHING_RAN if isinstance(error, InputError) else INTERRUPTED)
            raise


def _key(case: Planned) -> RowKey:
    return case.row.origin.workbook, case.row.origin.sheet, case.row.origin.number


def _repro(args: argparse.Namespace, settings: Settings, world_size: int, case: Planned) -> str:
    words = ["mc2-test", *case.row.origin.flags, "--world_size", case.world_size]
    defaults = {"scene": "npu", "device": "auto", "timeout": 300}
    for name in (*_CASE_FLAGS, "device", "soc", "kernels", "timeout"):
        value = getattr(args, name)
        if (
            value
            and value != defaults.get(name)
            and (name not in ("ep", "tp") or case.world_size == world_size)
        ):
            words += [f"--{name}", value]
    return shlex.join(map(str, words))


def _kernels_digest(args: argparse.Namespace) -> str:
    return _digest([args.kernels.read_bytes()])


def _digest(items: Sequence[object]) -> str:
    return hashlib.sha256(repr(items).encode(errors="backslashreplace")).hexdigest()[:16]
