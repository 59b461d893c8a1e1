"""Which results are red, and the exit status that follows."""

from collections.abc import Mapping

from mc2_harness.results.record import Status

PASSED, FAILED, NOTHING_RAN, INTERRUPTED = 0, 1, 2, 130


def exit_status(counts: Mapping[Status, int], fail_on_skip: bool) -> int:
    """0: every case that ran passed. 1: one did not. 2: none ran."""
    seen = {status for status, count in counts.items() if count}
    if seen <= {Status.SKIP}:
        return 2
    acceptable = {Status.PASS} if fail_on_skip else {Status.PASS, Status.SKIP}
    return 0 if seen <= acceptable else 1
