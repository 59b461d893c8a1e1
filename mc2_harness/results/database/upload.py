"""Stores a run in the database."""

import math
from datetime import timezone
from typing import Literal

import sqlalchemy as sa

from mc2_harness.results.database.connection import Database
from mc2_harness.results.database.schema import FLAKY, results, runs, set_up
from mc2_harness.results.record import CaseRecord
from mc2_harness.results.run_flags import checks_of
from mc2_harness.results.store import WITHDRAWN, Run
from mc2_harness.results.wording import describe_flake, name_values

_COPIED_FIELDS = set(results.columns.keys()) & set(CaseRecord.model_fields) - {"run", "seconds"}


def upload(run: Run, database: Database) -> Literal["uploaded", "updated", "already there"]:
    """All of the run or nothing. A run that has gone on since its last upload replaces that one."""
    info = run.info
    row = {
        "id": info.id,
        "host": info.host,
        "started_utc": info.started.astimezone(timezone.utc).replace(tzinfo=None),
        "chip": info.chip,
        "checks": checks_of(info),
        "versions": info.versions,
        "attempts": _progress(run),
    }
    with database.writing() as connection:
        set_up(connection)
        stored = connection.execute(sa.select(runs).where(runs.c.id == info.id)).first()
        if stored:
            if stored.attempts >= row["attempts"]:
                return "already there"
            connection.execute(results.delete().where(results.c.run == stored.number))
            connection.execute(runs.update().where(runs.c.id == info.id), row)
        else:
            connection.execute(runs.insert(), row)
        number = connection.scalar(sa.select(runs.c.number).where(runs.c.id == info.id))
        if run.all_cases:
            rows = [
                {"run": number, "position": i, **_cells(record)} for i, record in enumerate(run.all_cases)
            ]
            connection.execute(results.insert(), rows)
    return "updated" if stored else "uploaded"


def _progress(run: Run) -> int:
    """Grows with each attempt, and again when resuming withdraws one: the count alone would fall back."""
    path = run.folder / WITHDRAWN
    withdrawn = path.read_bytes().count(b"\n") if path.is_file() else 0
    # The plan counts too, since it brings the rows of the missing cases.
    return sum(record.attempt for record in run.records) + 2 * withdrawn + bool(run.info.plan)


def _cells(record: CaseRecord) -> dict[str, object]:
    fused = timing.fused if (timing := record.valid_timing) else None
    times = (fused.median_us, *fused.interval_us) if fused else (None, None, None)
    margin = record.margin
    cells: dict[str, object] = {
        **record.model_dump(mode="json", include=_COPIED_FIELDS),
        **dict(zip(("fused_us", "fused_low_us", "fused_high_us"), times, strict=True)),
        "seconds": record.seconds.total,
        "cascade_us": timing.cascade.median_us if timing else None,
        # MySQL stores no NaN or infinity.
        "worst_units": margin.worst_units if margin and math.isfinite(margin.worst_units) else None,
        "shape": " ".join(filter(None, [name_values(record.form.sizes), *record.form.dtypes])),
    }
    if record.is_flaky:
        failures = record.earlier_failures
        cells |= {"status": FLAKY, "fault": failures[0].fault, "message": describe_flake(failures)}
    return cells
