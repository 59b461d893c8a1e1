"""A run's plan: every case that it was asked to run. Its results are checked against this."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from mc2_harness.results.record import CaseRecord, PlannedCase, RunInfo, Status, row_key

PLAN = "plan.jsonl"


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def plan_content(cases: Iterable[PlannedCase]) -> bytes:
    return b"".join(case.model_dump_json().encode() + b"\n" for case in cases)


def read_plan(folder: Path, info: RunInfo) -> list[bytes] | None:
    """Its lines. None if the file is absent, or is not the one that the run wrote."""
    try:
        content = (folder / PLAN).read_bytes()
    except OSError:
        return None
    if digest_of(content) != info.plan:
        return None
    return content.splitlines()


def match_plan(plan: Iterable[bytes], records: Iterable[CaseRecord], info: RunInfo) -> Iterator[CaseRecord]:
    """The records that belong to a planned case, and then an ERROR for each planned case that has none."""
    unanswered = {_identity(PlannedCase.model_validate_json(line)): line for line in plan}
    yield from (record for record in records if unanswered.pop(_identity(record), None))
    cause = (
        (info.error or "the run's record is incomplete or was replaced")
        if info.finished
        else "the run has not finished"
    )
    message = f"no result: {cause}"
    for case in map(PlannedCase.model_validate_json, unanswered.values()):
        yield CaseRecord(**dict(case), status=Status.ERROR, message=message, attempt=0, finished=info.started)


def _identity(case: PlannedCase) -> tuple[object, ...]:
    return *row_key(case), case.fingerprint, case.world_size
