"""Reads the ranks' reports of a failed task, and separates the ranks at fault from those that waited."""

import re
import signal
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from mc2_harness.launch.outcome import TESTED_GROUP, Kind, RankReport
from mc2_harness.results.wording import name_ranks

# What gloo, the store and HCCL raise on a rank whose peer is gone or late.
_PEER_GONE = re.compile(
    r"Connection (closed|reset) by (remote )?peer|gloo.*(Broken pipe|Socket closed)|\b507057\b"
)
_PEER_LATE = re.compile(
    r"Timed out waiting \d+ms|Application timeout caused pair closure|wait timeout after \d+ms"
    r"|\b(EI0002|EI0006|507046)\b"
)
_WAITING = re.compile(r"/torch/distributed/|\.wait\(\)")
_MESSAGE_LENGTH = 500
Reports = Sequence[RankReport]


class Blame(NamedTuple):
    kind: Kind
    culprits: list[int]
    message: str


def blame(reports: Reports, expired: str | None) -> Blame:
    """`expired` names the bound that ran out, if one did, as in "300 s"."""
    if dead := [report for report in reports if report.state == "died"]:
        return _blame_ranks("crash", dead, [_death(report) for report in dead])
    raised = [report for report in reports if report.state == "raised"]
    if own := [report for report in raised if raised_by_itself(report)]:
        return _blame_ranks("error", own, [_exception(report) for report in own])
    if expired:
        return _hang(reports, f"did not finish within {expired}")
    late = [report for report in raised if gave_up_waiting(report)]
    if len(late) == len(reports) and not uneven_groups(reports):
        return Blame("timeout", [], f"every rank gave up waiting: rank 0 {_exception(late[0])}")
    if late:
        return _hang(reports, f"did not finish before {name_ranks(_ranks(late))} gave up waiting")
    if uneven_groups(reports):
        return _out_of_step(reports)
    if raised:
        return Blame("error", [], f"{name_ranks([raised[0].rank])} {_exception(raised[0])}")
    return Blame("done", [], "")


def gave_up_waiting(report: RankReport) -> bool:
    return bool(_PEER_LATE.search(report.exception_text))


def raised_by_itself(report: RankReport) -> bool:
    return report.state == "raised" and not (
        _PEER_GONE.search(report.exception_text) or gave_up_waiting(report)
    )


def uneven_groups(reports: Reports) -> dict[str, dict[int, int]]:
    """For each group whose ranks have begun different numbers of collectives, the number by rank."""
    groups: dict[str, dict[int, int]] = defaultdict(dict)
    for report in reports:
        for group, count in report.collectives.items():
            groups[group][report.rank] = count
    return {group: counts for group, counts in groups.items() if len(set(counts.values())) > 1}


def waits_for_returned_rank(reports: Reports) -> bool:
    """Whether a running rank is in a collective that a rank which has returned never began."""
    return any(
        reports[waiter].state == "running" and reports[gone].state == "returned"
        for counts in uneven_groups(reports).values()
        for waiter in counts
        for gone in counts
        if counts[waiter] > counts[gone]
    )


def _hang(reports: Reports, what: str) -> Blame:
    unfinished = [report for report in reports if report.is_unfinished]
    silent = [report.rank for report in reports if report.state == "silent"]
    groups = list(uneven_groups(reports).values())
    behind = {rank for counts in groups for rank in counts if counts[rank] == min(counts.values())}
    ahead = {rank for counts in groups for rank in counts if counts[rank] > min(counts.values())}
    culprits = (
        # When most ranks are silent, they are silent because they wait.
        (silent if 2 * len(silent) <= len(reports) else [])
        or [each.rank for each in unfinished if each.rank in behind - ahead and not _is_waiting(each)]
        or _minority(groups)
        or (_ranks(unfinished) if len(unfinished) < len(reports) and not groups else [])
    )
    if skippers := _skippers(reports):
        peers = [each for each in reports if each.rank in ahead and each.rank not in skippers]
        if peers and set(culprits) <= set(skippers):
            waiting_peers = f"{name_ranks(_ranks(peers))} began{_in_phases(peers)}"
            return Blame(
                "timeout",
                skippers,
                f"{name_ranks(skippers)} skipped a collective that {waiting_peers}, and so they {what}",
            )
    if culprits:
        named = [reports[rank] for rank in culprits]
        descriptions = [
            f"{what}{_in_phase(report)}" if report.is_unfinished else f"left the others waiting: they {what}"
            for report in named
        ]
        return _blame_ranks("timeout", named, descriptions)
    waiting = unfinished or reports
    return Blame(
        "timeout",
        [],
        f"{name_ranks(_ranks(waiting))} {what}{_in_phases(waiting)}; it is not known which rank caused it",
    )


def _skippers(reports: Reports) -> list[int]:
    """Ranks that are behind in the collectives under test, and have gone on to the harness's own."""
    behind: set[int] = set()
    gone_on: set[int] = set()
    for group, counts in uneven_groups(reports).items():
        fewest = {rank for rank, count in counts.items() if count == min(counts.values())}
        if group.endswith(TESTED_GROUP):
            behind |= fewest
        else:
            gone_on |= counts.keys() - fewest
    return sorted(behind & gone_on)


def _is_waiting(report: RankReport) -> bool:
    """A rank that is stuck inside a collective is behind because another one broke it."""
    return bool(_WAITING.search(report.stack.rpartition('File "')[2]))


def _out_of_step(reports: Reports) -> Blame:
    groups = list(uneven_groups(reports).values())
    counts = groups[0]
    counts_text = " and ".join(
        f"{name_ranks(rank for rank in counts if counts[rank] == count)} began {count}"
        for count, _ in reversed(Counter(counts.values()).most_common())
    )
    return Blame(
        "error", _minority(groups), f"an extra or missing collective broke the communicator: {counts_text}"
    )


def _minority(groups: list[dict[int, int]]) -> list[int]:
    unusual: set[int] = set()
    for counts in groups:
        (usual, most), (_, next_most) = Counter(counts.values()).most_common(2)
        if most == next_most:
            return []  # either half may be blocking the other
        # A rank that is behind most, but ahead of the last, only waits for that one.
        unusual.update(
            rank for rank, count in counts.items() if count > usual or usual > count == min(counts.values())
        )
    return sorted(unusual)


def _blame_ranks(kind: Kind, culprits: Reports, descriptions: list[str]) -> Blame:
    """One sentence: what the first culprit did, which ranks did the same, and which others failed."""
    alike = [
        report.rank
        for report, description in zip(culprits, descriptions, strict=True)
        if description == descriptions[0]
    ]
    others = [rank for rank in _ranks(culprits) if rank not in alike]
    also = f" (also {name_ranks(others)}, differently)" if others else ""
    return Blame(kind, _ranks(culprits), f"{name_ranks(alike)} {descriptions[0]}{also}")


def _ranks(reports: Reports) -> list[int]:
    return [report.rank for report in reports]


def _in_phase(report: RankReport) -> str:
    return f" in phase '{report.phase}'" if report.phase else ""


def _in_phases(reports: Reports) -> str:
    by_phase: dict[str, list[int]] = defaultdict(list)
    for report in reports:
        by_phase[_in_phase(report)].append(report.rank)
    if len(by_phase) == 1:
        return _in_phase(reports[0])
    return f" ({'; '.join(name_ranks(ranks) + phase for phase, ranks in by_phase.items() if phase)})"


def _exception(report: RankReport) -> str:
    text = " ".join(report.exception_text.split())
    if len(text) > _MESSAGE_LENGTH:
        text = f"{text[:_MESSAGE_LENGTH]}..."
    return f"raised {report.exception_type}{_in_phase(report)}{': ' if text else ''}{text}"


def _death(report: RankReport) -> str:
    code = report.exit_code or 0
    if code >= 0:
        return f"exited with status {code}{_in_phase(report)}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = ", perhaps because the server ran out of memory" if code == -signal.SIGKILL else ""
    return f"died of {name}{_in_phase(report)}{hint}"
