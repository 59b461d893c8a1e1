"""Each case's results over time: since when it fails, whether it is flaky, how its time has moved."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from itertools import pairwise, takewhile
from math import log
from statistics import median
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from mc2_harness.errors import InputError
from mc2_harness.results.database.connection import Database
from mc2_harness.results.database.schema import FLAKY, is_set_up, missing_columns, results, runs
from mc2_harness.results.record import Status
from mc2_harness.results.steps import find_steps

# Nights differ more than the samples of one night do.
SMALLEST_TIME_CHANGE = 0.10
SMALLEST_MARGIN_CHANGE = 0.25
# Added to margins before they are compared: exact results have 0, and tiny ones mean nothing.
_MARGIN_FLOOR = 0.1


class CaseIdentity(NamedTuple):
    """Results are compared only when all of this is equal."""

    op: str
    sheet: str
    case_name: str
    scene: str
    device: str
    chip: str | None
    world_size: int
    checks: str | None


@dataclass(frozen=True)
class StoredRun:
    id: str
    started_utc: datetime
    versions: Mapping[str, str | None]

    @property
    def known_versions(self) -> str:
        known = [f"{name} {version}" for name, version in sorted(self.versions.items()) if version]
        return ", ".join(known) or "unknown versions"

    def changes_since(self, earlier: "StoredRun") -> str:
        names = sorted({*earlier.versions, *self.versions})
        pairs = ((name, earlier.versions.get(name), self.versions.get(name)) for name in names)
        return ", ".join(f"{name} {old} -> {new}" for name, old, new in pairs if old != new)

    def __str__(self) -> str:
        label = self.versions.get("label")
        return f"run {self.id}" + (f" (label {label})" if label else "")


class PastResult(NamedTuple):
    run: StoredRun
    case_number: int
    attempt: int
    """0 if the case was planned and has no result."""
    status: str
    fault: str | None
    seconds: float
    fused_us: float | None
    fused_low_us: float | None
    fused_high_us: float | None
    cascade_us: float | None
    worst_units: float | None
    shape: str | None

    @property
    def passed(self) -> bool:
        return self.status in (Status.PASS, FLAKY)


class CaseStep(NamedTuple):
    """A figure of a case moved to a new level, and stayed there until the next step or the last run."""

    figure: Literal["time", "margin"]
    before: float
    after: float
    last_before: StoredRun
    first_after: StoredRun
    runs_after: int
    is_gradual: bool

    def __str__(self) -> str:
        if self.figure == "time":
            move = f"time {self.before:,.1f} us -> {self.after:,.1f} us ({self.after / self.before - 1:+.0%})"
        else:
            move = f"error margin {self.before:.2f} -> {self.after:.2f} units"
        if self.is_gradual:
            return f"{move} gradually, around {self.first_after}"
        changes = self.first_after.changes_since(self.last_before) or "the same versions"
        return f"{move} in {self.first_after}, for {self.runs_after} run(s); {changes}"


@dataclass(frozen=True)
class History:
    case: CaseIdentity
    # Oldest first; never empty.
    outcomes: list[PastResult]

    @property
    def failing_streak(self) -> list[PastResult]:
        """The failures since the last pass, oldest first."""
        return list(takewhile(lambda outcome: not outcome.passed, reversed(self.outcomes)))[::-1]

    @property
    def same_failures(self) -> list[PastResult]:
        """The end of the streak that has the last status. A FAIL that becomes a CRASH is a new failure."""
        status = self.outcomes[-1].status
        return list(takewhile(lambda outcome: outcome.status == status, reversed(self.failing_streak)))[::-1]

    @cached_property
    def steps(self) -> list[CaseStep]:
        times = [(each.run, each.fused_us) for each in self.outcomes if each.fused_us]
        margins = [(each.run, each.worst_units) for each in self.outcomes if each.worst_units is not None]
        widths = [
            log(each.fused_high_us / each.fused_low_us)
            for each in self.outcomes
            if each.fused_high_us and each.fused_low_us
        ]
        # A 95% interval is about four standard deviations wide.
        noise = median(widths) / 4 if widths else 0.0
        return [
            *_steps("time", times, SMALLEST_TIME_CHANGE, noise, floor=0.0),
            *_steps("margin", margins, SMALLEST_MARGIN_CHANGE, 0.0, floor=_MARGIN_FLOOR),
        ]

    @property
    def last_pass(self) -> PastResult | None:
        return next((outcome for outcome in reversed(self.outcomes) if outcome.passed), None)

    @property
    def is_flaky(self) -> bool:
        """Whether a retry passed, or the verdict changed twice under one set of library versions."""
        if any(outcome.status == FLAKY for outcome in self.outcomes):
            return True
        verdicts = defaultdict(list)
        for outcome in self.outcomes:
            if outcome.attempt:
                verdicts[frozenset(outcome.run.versions.items())].append(outcome.passed)
        return any(sum(a != b for a, b in pairwise(each)) >= 2 for each in verdicts.values())

    @property
    def time_change(self) -> tuple[float, float] | None:
        """The median of the earlier times and the last time, if they differ by more than noise."""
        timed = [outcome for outcome in self.outcomes if outcome.fused_us]
        if len(timed) < 2:
            return None
        *earlier, last = (outcome.fused_us or 0.0 for outcome in timed)
        usual = median(earlier)
        within_noise = (timed[-1].fused_low_us or last) <= usual <= (timed[-1].fused_high_us or last)
        return None if within_noise or abs(last / usual - 1) < SMALLEST_TIME_CHANGE else (usual, last)


def _steps(
    figure: Literal["time", "margin"],
    values: Sequence[tuple[StoredRun, float]],
    smallest_change: float,
    noise: float,
    floor: float,
) -> Iterator[CaseStep]:
    for step in find_steps([value + floor for _, value in values], smallest_change, noise):
        before, after = (max(level - floor, 0.0) for level in (step.before, step.after))
        around = values[step.start - 1][0], values[step.start][0]
        yield CaseStep(figure, before, after, *around, step.length, step.is_gradual)


def load_histories(
    database: Database, days: int, op: str | None = None, case_names: Collection[str] = ()
) -> list[History]:
    """The cases that ran in the `days` up to the newest run. Skipping or saving inputs is not running."""
    empty = InputError(f"the database {database} holds no run: store one with mc2-test upload")
    if database.is_absent:
        raise empty
    with database.reading() as connection:
        if not is_set_up(connection):
            raise empty
        all_runs = connection.execute(sa.select(runs).order_by(runs.c.started_utc, runs.c.id)).all()
        if not all_runs:
            raise empty
        newest = all_runs[-1].started_utc
        recent = {
            run.number: StoredRun(run.id, run.started_utc, run.versions)
            for run in all_runs
            if (newest - run.started_utc) / timedelta(days=1) <= days
        }
        columns: dict[str, sa.ColumnElement[Any]] = dict([*runs.c.items(), *results.c.items()])
        # Reading never migrates, so that a user who may not write can still ask.
        columns |= {name: sa.null().label(name) for name in missing_columns(connection)}
        query = (
            sa.select(results.c.run, results.c.fingerprint)
            .add_columns(*(columns[name] for name in (*CaseIdentity._fields, *PastResult._fields[1:])))
            .join_from(results, runs)
            .where(results.c.run.in_(recent), results.c.status != "SKIP", results.c.purpose != "inputs")
            .order_by(runs.c.started_utc, runs.c.id, results.c.position)
        )
        if op:
            query = query.where(results.c.op == op)
        if case_names:
            query = query.where(results.c.case_name.in_(case_names))
        split = len(CaseIdentity._fields)
        return _group(
            (CaseIdentity(*cells[:split]), fingerprint, PastResult(recent[run], *cells[split:]))
            for run, fingerprint, *cells in connection.execute(query)
        )


def runs_without_cases(database: Database) -> list[str]:
    """Those that stopped before they had read their cases, since the last run of their host that had."""
    has_cases = sa.exists().where(results.c.run == runs.c.number)
    query = sa.select(runs.c.id, runs.c.host, has_cases).order_by(runs.c.started_utc, runs.c.id)
    by_host: dict[str, list[str]] = {}
    with database.reading() as connection:
        for run_id, host, is_planned in connection.execute(query):
            by_host[host] = [] if is_planned else [*by_host.get(host, []), run_id]
    return [run_id for ids in by_host.values() for run_id in ids]


def _group(rows: Iterable[tuple[CaseIdentity, str, PastResult]]) -> list[History]:
    """Namesakes are kept apart, a moved row keeps its history, and an edited row starts a new one."""
    outcomes = defaultdict(list)
    current_fingerprints = {}
    for case, fingerprint, outcome in rows:
        outcomes[case, fingerprint].append(outcome)
        current_fingerprints[case, outcome.case_number] = fingerprint
    return [
        History(case, each)
        for (case, fingerprint), each in outcomes.items()
        if current_fingerprints[case, each[-1].case_number] == fingerprint
    ]
