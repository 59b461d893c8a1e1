"""A run's plan: every case that it was asked to run. Its results are checked against this."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from mc2_harness.results.record import CaseRecord, PlannedCase, RunInfo, Status, row_key

PLAN = "plan.jsonl"


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def plan_content(cases: Iterable[PlannedCase]) -> bytes:
    return "".join(case.model_dump_json() + "\n" for case in cases).encode()


def read_plan(folder: Path, info: RunInfo) -> list[PlannedCase] | None:
    """None if the file is absent, or is not the one that the run wrote."""
    try:
        content = (folder / PLAN).read_bytes()
    except OSError:
        return None
    if digest_of(content) != info.plan:
        return None
    return [PlannedCase.model_validate_json(line) for line in content.splitlines()]


def match_plan(
    plan: Sequence[PlannedCase], records: Sequence[CaseRecord], info: RunInfo
) -> tuple[list[CaseRecord], list[CaseRecord]]:
    """The records that belong to a planned case, and an ERROR for each planned case that has none."""
    unanswered = {(row_key(case), case.fingerprint, case.world_size): case for case in plan}
    found = [
        record
        for record in records
        if unanswered.pop((row_key(record), record.fingerprint, record.world_size), None)
    ]
    cause = (
        (info.error or "the run's record is incomplete or was replaced")
        if info.finished
        else "the run has not finished"
    )
    message = f"no result: {cause}"
    missing = [
        CaseRecord(**dict(case), status=Status.ERROR, message=message, attempt=0, finished=info.started)
        for case in unanswered.values()
    ]
    return found, missing
