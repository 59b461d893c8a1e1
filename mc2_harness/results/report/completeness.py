"""Finds what is missing from a set of runs, and the runs that do not belong together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import PurePath

from mc2_harness.results.exit_status import is_red
from mc2_harness.results.loaded_code import read_loaded
from mc2_harness.results.record import RunInfo, Status
from mc2_harness.results.run_flags import checks_of, flags_given
from mc2_harness.results.store import Run
from mc2_harness.results.waivers import outdated_in_run
from mc2_harness.results.wording import name_numbers

# Parts of one job that lie further apart than this are from different nights.
LONGEST_PAUSE = timedelta(hours=12)
_SAME_IN_A_SUITE = ("label", "mc2_test", "torch", "torch_npu", "cann", "cann_timestamp", "custom_ops")
_SAME_IN_SHARDS = (*_SAME_IN_A_SUITE, "kernels", "plugins")
_MOST_NAMED = 3


def target_of(device: str, chip: str | None) -> str:
    return f"{device} {chip}" if chip and device != "cpu" else device


def gaps_in_run(run: Run) -> Iterator[str]:
    info = run.info
    if not info.finished:
        why = f" It stopped with: {info.error}" if info.error else ""
        yield f"Run {info.id} has not finished, so cases may be missing.{why}"
    elif info.exit_status and not _shows_its_cause(run):
        cause = info.error or "cases were skipped, or none ran or could be compared"
        yield f"Run {info.id} ended with exit status {info.exit_status}: {cause}."
    if run.has_lost_plan:
        yield f"The plan of run {info.id} is lost or damaged, so cases may be missing."
    if run.missing:
        names = ", ".join(record.case_name for record in run.missing[:_MOST_NAMED])
        more = " and others" * (len(run.missing) > _MOST_NAMED)
        yield f"Run {info.id} has no result for {len(run.missing)} planned case(s): {names}{more}."


def _shows_its_cause(run: Run) -> bool:
    """Whether only its cases and waivers made the run red. A report with other waivers may forgive those."""
    cases, info = run.all_cases, run.info
    fails_on_skips = "--fail-on-skip" in info.command and any(case.status is Status.SKIP for case in cases)
    return not (info.error or fails_on_skips) and (
        any(map(is_red, cases)) or bool(outdated_in_run(cases, info))
    )


def gaps_between_runs(runs: Sequence[Run]) -> Iterator[str]:
    """`runs` are oldest first. Of two runs of one part, the newer counts."""
    yield from _gaps_in_shards(runs)
    yield from _gaps_in_suites(runs)


def _gaps_in_shards(runs: Sequence[Run]) -> Iterator[str]:
    sweeps: dict[tuple[str, int, str | None], dict[int, Run]] = defaultdict(dict)
    for run in runs:
        if run.info.shard:
            index, count = run.info.shard
            sweeps[_sweep_name(run.info), count, run.info.all_shards][index] = run
    for (name, count, cases), shards in sweeps.items():
        if missing := [f"{index}/{count}" for index in range(count) if index not in shards]:
            has_rival = cases and any(
                key[:2] == (name, count) and key[2] not in (None, cases) for key in sweeps
            )
            why = " Its shards were given different cases or numbers of ranks." if has_rival else ""
            yield f"Missing shard {', '.join(missing)} of {name}.{why}"
        yield from _mismatches(f"The shards of {name}", list(shards.values()), _SAME_IN_SHARDS)


def _gaps_in_suites(runs: Sequence[Run]) -> Iterator[str]:
    suites: dict[str, dict[tuple[int, int], Run]] = defaultdict(dict)
    for run in runs:
        if part := run.info.suite:
            suites[part.digest][part.group, part.sweep] = run
    for digest, present in suites.items():
        parts = [run.info.suite for run in present.values() if run.info.suite]
        name, sizes = f"the suite {digest}", {part.group: part.sweeps for part in parts}
        why = " The runs are of different suites, chips or workbooks." if len(suites) > 1 else ""
        if groups := [group for group in range(parts[0].groups) if group not in sizes]:
            yield f"Missing {name_numbers('group', groups)} of {name}, which has {parts[0].groups}.{why}"
        for group, size in sizes.items():
            if sweeps := [sweep for sweep in range(1, size + 1) if (group, sweep) not in present]:
                yield f"Missing {name_numbers('sweep', sweeps)} of {size} in group {group} of {name}.{why}"
        yield from _mismatches(f"The parts of {name}", list(present.values()), _SAME_IN_A_SUITE)


def _mismatches(subject: str, parts: Sequence[Run], names: Sequence[str]) -> Iterator[str]:
    started = [run for run in parts if run.info.finished]
    for name in names:
        values = {run.info.versions.get(name) for run in started}
        # A run whose workers never started does not know the libraries' versions.
        if len(values if name in ("label", "custom_ops") else values - {None}) > 1:
            listed = " and ".join(sorted(value or "none" for value in values))
            yield f"{subject} tested different builds: {name} is {listed}."
    if file := _changed_file(started):
        yield f"{subject} tested different builds: {file} differs."
    ordered = sorted((run.info for run in started), key=lambda info: info.started.timestamp())
    for index, later in enumerate(ordered[1:], 1):
        earlier = max(ordered[:index], key=lambda info: (info.finished or info.started).timestamp())
        pause = later.started.timestamp() - (earlier.finished or earlier.started).timestamp()
        if pause > LONGEST_PAUSE.total_seconds():
            yield (
                f"{subject} are not from the same night: run {earlier.id} ended {pause / 3600:.0f} hours "
                f"before run {later.id} started."
            )


def _changed_file(parts: Sequence[Run]) -> str | None:
    seen: dict[tuple[str, ...], set[str]] = {}
    for run in parts:
        for key, digests in _local_files(run).items():
            if seen.setdefault(key, digests).isdisjoint(digests):
                return key[-1]
    return None


def _local_files(run: Run) -> Mapping[tuple[str, ...], set[str]]:
    """By path, and also by name beside the same --kernels and --plugin: each server has its own folders."""
    entry_files = [run.info.versions.get(name) or "" for name in ("kernels", "plugins")]
    files = defaultdict(set)
    for file in read_loaded(run.folder):
        if file.is_local:
            for key in ((file.path,), (*entry_files, PurePath(file.path).name)):
                files[key].add(file.digest)
    return files


def _sweep_name(info: RunInfo) -> str:
    """Names what the shards of one sweep share. Their folders and ports differ from server to server."""
    given = flags_given(info, ("xlsx", "op", "sheet"))
    names = [PurePath(workbook).name for workbook in given.get("xlsx", [])]
    place = f"scene {info.scene} on {target_of(info.device, info.chip)}"
    words = [*names, *given.get("op", []), *given.get("sheet", []), checks_of(info), place]
    return " ".join(filter(None, words))
