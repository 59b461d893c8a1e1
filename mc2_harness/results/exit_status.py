"""Which results are red, and the exit status that follows."""

from collections.abc import Iterable

from mc2_harness.results.record import CaseRecord, Status
from mc2_harness.results.timing import Change
from mc2_harness.results.waivers import did_not_pass

PASSED, FAILED, NOTHING_RAN, INTERRUPTED = 0, 1, 2, 130


def is_red(record: CaseRecord, change: Change | None = None) -> bool:
    """Whether this result makes its run fail. The exit status, JUnit and the report's gate all ask here.

    `change` replaces the record's own, when a report compares it with another baseline.
    """
    return did_not_pass(record, change) and record.waiver is None


def exit_status(records: Iterable[CaseRecord], fail_on_skip: bool) -> int:
    kinds = {(record.status is Status.SKIP, is_red(record)) for record in records}
    if all(is_skipped for is_skipped, _ in kinds):
        return NOTHING_RAN
    return FAILED if any(red or (is_skipped and fail_on_skip) for is_skipped, red in kinds) else PASSED
