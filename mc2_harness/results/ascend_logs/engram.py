"""Decodes the timeouts and assertions of the Engram kernels, and names the likely culprit."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

FORWARD, GRADIENT = "EngramFetch", "EngramFetchGrad"

_BARRIER = "all ranks' flags at the opening barrier (a rank never launched the operator)"
# Each kernel numbers its waits in its own way.
_WAITS = {
    (FORWARD, 1): _BARRIER,
    (GRADIENT, 1): "its read of a peer's credit counter (a bad link or a dead peer)",
    (GRADIENT, 2): _BARRIER,
    (GRADIENT, 3): "a receiver to free a window slot (a stalled receiver)",
    (GRADIENT, 4): "a sender to advance its write counter (a stalled sender, or mismatched contexts)",
}
_ASSERTIONS = {
    "WriteNbi failed,": "a write to a peer failed",
    "WriteWithNotifyNbi failed,": "a write of rows to a peer failed",
    "Drain failed,": "its pending transfers did not complete",
    "CreditRead launch failed,": "a read of a peer's credit counter could not start",
    "invalid rankSize:": "the communicator and the tiling disagree on the number of ranks",
    "sort-phase UB pool overflow:": "tiling found too little on-chip memory to sort the ids",
    "unique-phase UB pool overflow:": "tiling found too little on-chip memory to sum rows this wide",
    "UB pool overflow:": "the kernel's buffers do not fit its on-chip memory",
    "pendingHandles overflow:": "too many transfers were pending at once",
    "FlushAccum cast staging overflow:": "a row does not fit the buffer in which it is rounded",
}
_TIMEOUT = re.compile(r"timeout, (?:tag=(\d+), )?rankId=(\d+), aivId=\d+, elapsed=\d+ us")
_ASSERTION = re.compile(f"({'|'.join(_ASSERTIONS)}).*=")
_OPERATOR = re.compile(r"engram_?fetch(_?grad)?", re.IGNORECASE)


@dataclass(frozen=True)
class Event:
    rank: int | None
    description: str
    timed_out: bool
    # The other end of a transfer that failed.
    peer: int | None = None


@dataclass(frozen=True)
class Culprit:
    ranks: list[int]
    reason: str


def events(lines: Iterable[str]) -> Iterator[Event]:
    """The events in one file. A timeout belongs to the operator that the file named last."""
    operator = None
    for line in lines:
        if named := _OPERATOR.search(line):
            operator = GRADIENT if named[1] else FORWARD
        if timeout := _TIMEOUT.search(line):
            yield Event(_field(line, "rankId"), _describe_wait(operator, timeout[1]), timed_out=True)
        elif assertion := _ASSERTION.search(line):
            peer = _field(line, "dstRank") if "failed" in assertion[1] else None
            yield Event(_field(line, "rankId"), _ASSERTIONS[assertion[1]], timed_out=False, peer=peer)


def _field(line: str, name: str) -> int | None:
    """A rank. A longer number, such as 4294967295, means that the kernel did not know it."""
    match = re.search(rf"\b{name}=(\d{{1,6}})(?!\d)", line)
    return int(match[1]) if match else None


def _describe_wait(operator: str | None, tag: str | None) -> str:
    if tag is None:
        return f"{operator or 'a kernel'} timed out; this build does not say in which wait"
    if operator:
        return f"{operator} timed out waiting for {_WAITS.get((operator, int(tag)), f'tag {tag}')}"
    readings = "".join(f"; in {op} that is {wait}" for (op, n), wait in _WAITS.items() if n == int(tag))
    return f"an operator that the log does not name timed out waiting for tag {tag}{readings}"


def likely_culprit(found: Sequence[Event], world_size: int | None = None) -> Culprit:
    """Who the others waited for, from all ranks' events of one failure. No ranks when nobody stands out."""
    stopped = {event.rank: event.peer for event in found if not event.timed_out and event.rank is not None}
    if stopped:
        return _blame_assertions(stopped)
    waits = {event.rank: event.description for event in found if event.timed_out and event.rank is not None}
    if not waits:
        return Culprit([], "no line names a rank")
    if silent := sorted(set(range(world_size or max(waits) + 1)) - set(waits)):
        if len(silent) > len(waits):
            return Culprit([], "most ranks reported nothing; their logs may be missing")
        return Culprit(silent, "only the other ranks reported a timeout")
    if world_size is None:
        return Culprit([], f"ranks 0 to {max(waits)} all waited; if there are more ranks, suspect those")
    if (usual := _majority(waits.values())) and (odd := [r for r in sorted(waits) if waits[r] != usual]):
        return Culprit(odd, "all ranks timed out, but the other ranks waited for something else")
    return Culprit([], "all ranks waited; check the links, and that all ranks passed matching contexts")


def _blame_assertions(peer_by_rank: dict[int, int | None]) -> Culprit:
    peers = [peer for peer in peer_by_rank.values() if peer is not None]
    if len(peers) > 1 and (peer := _majority(peers)) is not None:
        return Culprit([peer], "transfers from several ranks to it failed")
    link = f"; its link to rank {peers[0]} is suspect too" if len(peers) == 1 else ""
    return Culprit(sorted(peer_by_rank), f"an assertion stopped the kernel there{link}")


def _majority(values: Collection[T]) -> T | None:
    value, count = Counter(values).most_common(1)[0]
    return value if 2 * count > len(values) else None
