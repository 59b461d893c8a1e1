"""Which failures a waiver covers, and which waivers are out of date."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from mc2_harness.results.record import CaseRecord, Failure, RunInfo, Status, Waiver
from mc2_harness.results.timing import Change


def is_slower(record: CaseRecord, change: Change | None = None) -> bool:
    """`change` replaces the record's own, when a report compares it with another baseline."""
    change = change or (record.timing.change if record.timing else None)
    return change is not None and change.verdict == "slower"


def did_not_pass(record: CaseRecord, change: Change | None = None) -> bool:
    return record.failed or record.is_flaky or is_slower(record, change)


def waiver_of(record: CaseRecord, info: RunInfo, change: Change | None = None) -> str | None:
    """The reasons, if the run's waivers cover everything that is wrong with this result."""
    if not info.waivers or not record.attempt or not did_not_pass(record, change):
        return None
    valid = [each for each in _naming(record, info) if not info.waivers.has_expired(each)]
    needs = [[each for each in valid if _covers(each, failure, record)] for failure in record.failures]
    # Neither of these is a wrong result, so only a waiver with that status covers it.
    for status, applies in (("ERROR", record.was_rejected), ("SLOWER", is_slower(record, change))):
        if applies:
            needs.append([each for each in valid if each.status == status and not each.fault])
    return "; ".join(dict.fromkeys(covering[0].reason for covering in needs)) if all(needs) else None


def outdated_waivers(cases: Iterable[tuple[CaseRecord, RunInfo, Change | None]], is_whole: bool) -> list[str]:
    """One line for each waiver of these cases that has expired or is no longer needed.

    Without `is_whole`, a waiver's failing cases may be in another part of the night.
    """
    expired, is_needed = {}, defaultdict[Waiver, bool](bool)
    for record, info, change in cases:
        for waiver in _naming(record, info):
            if info.waivers and info.waivers.has_expired(waiver):
                expired[waiver] = f"{waiver} expired after {waiver.until}: renew it or remove it"
            elif not waiver.may_pass and _can_show(waiver, record, change):
                is_needed[waiver] |= did_not_pass(record, change)
    needless = [waiver for waiver, needed in is_needed.items() if is_whole and not needed]
    return [*expired.values(), *(f"all cases of {waiver} pass: remove it" for waiver in needless)]


def outdated_in_run(records: Iterable[CaseRecord], info: RunInfo) -> list[str]:
    return outdated_waivers(((record, info, None) for record in records), is_whole_job(info))


def is_whole_job(info: RunInfo) -> bool:
    """Whether the run has all the cases of its job: it is no shard, no part of a suite and no rerun."""
    has_other_shards = info.shard and info.shard[1] > 1
    has_other_sweeps = info.suite and info.suite.groups * info.suite.sweeps > 1
    return not (has_other_shards or has_other_sweeps or info.rerun_of)


def unmatched_waivers(cases: Iterable[tuple[CaseRecord, RunInfo]]) -> list[Waiver]:
    """Those that name none of these cases, though they are for their chips."""
    given: dict[Waiver, None] = {}
    matched: set[Waiver] = set()
    for record, info in cases:
        if info.waivers:
            given |= dict.fromkeys(each for each in info.waivers.tables if each.chip in (None, info.chip))
            matched.update(_naming(record, info))
    return [waiver for waiver in given if waiver not in matched and not waiver.may_pass]


def _naming(record: CaseRecord, info: RunInfo) -> Iterator[Waiver]:
    for waiver in info.waivers.tables if info.waivers else ():
        if (
            waiver.op == record.op
            and waiver.chip in (None, info.chip)
            and waiver.scene in (None, record.scene)
            # A name may have brackets, which a glob reads as a set of characters.
            and (waiver.case == record.case_name or fnmatchcase(record.case_name, waiver.case))
        ):
            yield waiver


def _covers(waiver: Waiver, failure: Failure, record: CaseRecord) -> bool:
    statuses = (None, failure.status.value, *["FLAKY"] * record.is_flaky)
    return waiver.status in statuses and waiver.fault in (None, failure.fault)


def _can_show(waiver: Waiver, record: CaseRecord, change: Change | None) -> bool:
    """Whether a pass of this case is evidence that the waiver is no longer needed."""
    if waiver.status == "SLOWER":
        change = change or (record.timing.change if record.timing else None)
        return change is not None and change.verdict != "not compared"
    # A flaky case passes on most nights.
    return waiver.status != "FLAKY" and record.status is not Status.SKIP and record.purpose != "inputs"
