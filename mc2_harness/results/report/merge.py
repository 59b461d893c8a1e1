"""Merges runs or shards, and says what changed since a baseline."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from mc2_harness.errors import InputError
from mc2_harness.results.curves import Curve, curves_of
from mc2_harness.results.exit_status import is_red
from mc2_harness.results.files import printable
from mc2_harness.results.record import CaseRecord, RunInfo, Status, Waivers, row_key
from mc2_harness.results.report.completeness import gaps_between_runs, gaps_in_run, target_of
from mc2_harness.results.run_flags import checks_of
from mc2_harness.results.store import CaseKey, Run, case_key
from mc2_harness.results.timing import Change
from mc2_harness.results.waivers import is_whole_job, outdated_waivers, unmatched_waivers, waiver_of

NEW_FAILURE = "new failure"
REGRESSION = "regression"
NEWLY_SKIPPED = "newly skipped"
FIXED = "fixed"
NEWS = (NEW_FAILURE, REGRESSION, NEWLY_SKIPPED, FIXED)
SAVED = "SAVED"
_WORTH_A_LOOK = 0.10
_MOST_NAMED = 2

Item = TypeVar("Item")
Key = TypeVar("Key")


@dataclass
class Entry:
    record: CaseRecord
    run: RunInfo
    # The flags that change what the run checks.
    checks: str
    # "cpu", or "npu" and the chip. Results of different targets are never added up or compared.
    target: str
    change: Change | None
    before: Status | None = None
    # Whether the baseline has results for this target.
    compared: bool = False
    was_waived: bool = False

    @property
    def status(self) -> str:
        """A scene that only saves inputs has judged nothing, so its cases do not read PASS."""
        only_saved = self.record.status is Status.PASS and self.record.purpose == "inputs"
        return SAVED if only_saved else self.record.status.value

    @property
    def failed(self) -> bool:
        return _failed(self.record.status)

    @property
    def is_red(self) -> bool:
        return is_red(self.record, self.change)

    @property
    def is_newly_red(self) -> bool:
        """Also when it fails in another way than before, such as a FAIL that has become a CRASH."""
        is_known = _failed(self.before) and (self.before is self.record.status or not self.failed)
        return self.is_red and (self.regressed or self.was_waived or not is_known)

    @property
    def regressed(self) -> bool:
        return self.change is not None and self.change.verdict == "slower"

    @property
    def looks_slower(self) -> bool:
        """Whether its time has clearly grown and it is no regression, as when the cascade has slowed too."""
        timing, before = self.record.valid_timing, self.change.baseline if self.change else None
        if not (timing and before) or self.regressed:
            return False
        return timing.fused.interval_us[0] > before.fused_us.high * (1 + _WORTH_A_LOOK)

    @property
    def is_not_compared(self) -> bool:
        return bool(self.record.valid_timing and self.change and self.change.verdict == "not compared")

    @property
    def news(self) -> str | None:
        if self.record.waiver:
            return None
        if self.compared and (self.failed or self.record.is_flaky) and self.is_newly_red:
            return NEW_FAILURE
        if self.regressed:
            return REGRESSION
        if self.record.status is Status.SKIP and self.before not in (None, Status.SKIP):
            return NEWLY_SKIPPED
        passed = self.record.status is Status.PASS and not self.record.is_flaky
        return FIXED if passed and _failed(self.before) else None


@dataclass(frozen=True)
class Merged:
    runs: list[Run]
    baseline: list[Run]
    entries: list[Entry]
    # Missing cases, shards and groups, and runs that do not fit. With any, nothing may look green.
    gaps: list[str]
    # The gaps, and other reasons why the entries may not be the whole truth.
    warnings: list[str]
    # Expired, or no longer needed. They are among the warnings, and turn the result red.
    outdated_waivers: list[str]

    @cached_property
    def curves(self) -> list[tuple[Curve, list[Entry]]]:
        """Each with the entries of its points. A curve may span shards, but not targets or checks.

        Those whose crossover has moved since the baseline come first.
        """
        found = []
        for entries in grouped(self.entries, lambda entry: (entry.target, entry.checks)).values():
            by_record = {id(entry.record): entry for entry in entries}
            for curve in curves_of((entry.record, entry.change) for entry in entries):
                found.append((curve, [by_record[id(point.record)] for point in curve.points]))
        return sorted(found, key=lambda pair: not pair[0].has_moved)


def merge(
    runs: Iterable[Run], baseline: Iterable[Run] = (), all_parts: bool = True, waivers: Waivers | None = None
) -> Merged:
    """`waivers` replace those that the runs were given."""
    runs, baseline = _oldest_first(runs), _oldest_first(baseline)
    if both := {run.info.id for run in runs} & {run.info.id for run in baseline}:
        raise InputError(f"run {min(both)} cannot be its own baseline: give an earlier run")
    entries = _entries(runs)
    gaps = _gaps(runs, all_parts)
    warnings = [*gaps]
    if repeats := sum(len(run.all_cases) for run in runs) - len(entries):
        warnings.append(f"{repeats} result(s) are left out because a newer run has the same case.")
    if baseline:
        # A case that did not run before did not fail before.
        earlier = [entry for entry in _entries(baseline) if entry.record.attempt]
        warnings += [f"Baseline: {warning}" for warning in _gaps(baseline, all_parts=True)]
        warnings += _compare_statuses(earlier, entries)
        _compare_timings(earlier, entries)
    _waive(entries, waivers)
    warnings += _timing_warnings(entries)
    is_whole = (all_parts and not gaps and not all(run.info.rerun_of for run in runs)) or all(
        is_whole_job(run.info) for run in runs
    )
    outdated = outdated_waivers(((entry.record, entry.run, entry.change) for entry in entries), is_whole)
    unmatched = unmatched_waivers((entry.record, entry.run) for entry in entries) if is_whole else []
    warnings += [*outdated, *(f"{waiver} matches no case" for waiver in unmatched)]
    return Merged(runs, baseline, entries, gaps, warnings, outdated)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _failed(status: Status | None) -> bool:
    return status not in (None, Status.PASS, Status.SKIP)


def _oldest_first(runs: Iterable[Run]) -> list[Run]:
    return sorted({run.folder: run for run in runs}.values(), key=lambda run: run.info.started.timestamp())


def _gaps(runs: Sequence[Run], all_parts: bool) -> list[str]:
    between = gaps_between_runs(runs) if all_parts else ()
    # A command that did not start leaves no gap if the same command was run again.
    newest = {run.info.identity: run for run in runs}
    counted = [
        run
        for run in runs
        if run.info.plan or run.records or not run.info.identity or newest[run.info.identity] is run
    ]
    if all_parts:
        # With fewer cases than shards, a shard has nothing to run.
        counted = [run for run in counted if not (run.info.shard and run.info.finished and _is_empty(run))]
    return [*between, *(gap for run in counted for gap in gaps_in_run(run))]


def _is_empty(run: Run) -> bool:
    return run.info.plan is not None and not (run.all_cases or run.has_lost_plan)


def _waive(entries: Sequence[Entry], waivers: Waivers | None) -> None:
    """Again, because a report may find a case slower or flaky, or have other waivers."""
    for of_run in grouped(entries, lambda entry: entry.run.id).values():
        info = of_run[0].run.model_copy(update={"waivers": waivers or of_run[0].run.waivers})
        for entry in of_run:
            entry.run = info
            if (reason := waiver_of(entry.record, info, entry.change)) != entry.record.waiver:
                entry.record = entry.record.model_copy(update={"waiver": reason})


def _after(older: Entry, newer: Entry) -> Entry:
    """A newer result replaces an older one. But a failure of the same case and build is not forgotten."""
    if (older.record.fingerprint, older.run.versions) == (newer.record.fingerprint, newer.run.versions):
        failures = [*older.record.failures, *newer.record.earlier_failures]
        newer.record = newer.record.model_copy(update={"earlier_failures": failures})
    return newer


def _entries(runs: Sequence[Run]) -> list[Entry]:
    entries: dict[object, Entry] = {}
    for run in runs:
        checks = checks_of(run.info)
        for record in run.all_cases:
            target = target_of(record.device, run.info.chip)
            entry = Entry(record, run.info, checks, target, record.timing.change if record.timing else None)
            key = target, checks, row_key(record), case_key(record)
            entries[key] = _after(entries[key], entry) if key in entries else entry
    return list(entries.values())


def _compare_statuses(earlier: Sequence[Entry], entries: Sequence[Entry]) -> list[str]:
    by_case = grouped(earlier, _case)
    targets = {entry.target for entry in earlier}
    for entry in entries:
        entry.compared = entry.target in targets
        if namesakes := by_case.get(_case(entry)):
            before = _closest(namesakes, entry).record
            entry.before, entry.was_waived = before.status, before.waiver is not None
    warnings = [
        f"The baseline has no results on {target}, so those cases are not compared."
        for target in sorted({entry.target for entry in entries} - targets)
    ]
    present = set(map(_case, entries))
    if gone := [namesakes[0] for case, namesakes in by_case.items() if case not in present]:
        warnings.append(f"{len(gone)} case(s) of the baseline have no result here: {_some(gone)}.")
    return warnings


def _timing_warnings(entries: Sequence[Entry]) -> Iterator[str]:
    if slower := [entry for entry in entries if entry.looks_slower and not entry.record.waiver]:
        yield f"{len(slower)} case(s) take longer than before, but pass the gate: {_some(slower)}."
    if left_out := [entry for entry in entries if entry.is_not_compared]:
        timed = sum(entry.record.valid_timing is not None for entry in entries)
        yield f"{len(left_out)} of {timed} timing(s) could not be compared: {_some(left_out)}."


def _some(entries: Sequence[Entry]) -> str:
    names = ", ".join(f"{entry.record.op} {entry.record.case_name}" for entry in entries[:_MOST_NAMED])
    return printable(names) + " and others" * (len(entries) > _MOST_NAMED)


def _case(entry: Entry) -> tuple[str, CaseKey]:
    return entry.target, case_key(entry.record)


def _closest(namesakes: Sequence[Entry], entry: Entry) -> Entry:
    """Two cases may have one name, and two sweeps may check one case. Of equals, the newest."""
    return max(
        reversed(namesakes),
        key=lambda each: (
            each.checks == entry.checks,
            each.record.workbook == entry.record.workbook,
            each.record.fingerprint == entry.record.fingerprint,
            each.record.case_number == entry.record.case_number,
        ),
    )


def _compare_timings(earlier: Sequence[Entry], entries: Sequence[Entry]) -> None:
    from mc2_harness.results.regression import compare_runs

    baselines = grouped(earlier, _conditions)
    for group in grouped(entries, lambda entry: (_conditions(entry), _sweep(entry))).values():
        # Of two results for one row the last counts, so that of the same sweep comes last.
        candidates = baselines.get(_conditions(group[0]), [])
        candidates.sort(key=lambda entry: _sweep(entry) == _sweep(group[0]))
        before = [entry.record for entry in candidates]
        changes = compare_runs(before, [entry.record for entry in group])
        for entry in group:
            change = changes.get(row_key(entry.record))
            # A baseline that cannot judge the case does not acquit it.
            if not (entry.regressed and change and change.verdict == "not compared"):
                entry.change = change


def _sweep(entry: Entry) -> tuple[str, str]:
    return entry.record.scene, entry.checks


def _conditions(entry: Entry) -> tuple[str, int]:
    """Not the scene: those that time a case all do the same."""
    return entry.target, entry.record.world_size
