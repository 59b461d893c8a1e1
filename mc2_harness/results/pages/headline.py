"""What the first screen says: whether the night is red, and why."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from mc2_harness.results.record import Status
from mc2_harness.results.report.merge import (
    FIXED,
    NEW_FAILURE,
    NEWLY_SKIPPED,
    REGRESSION,
    SAVED,
    Entry,
    Merged,
)
from mc2_harness.results.wording import counted

Tone = Literal["bad", "warn", "good", "plain"]

FAILURE, MISSING, FLAKY, WAIVED, SLOW_RANK = "failure", "missing result", "flaky", "waived", "slow rank"
LOOKS_SLOWER, NOT_COMPARED = "may be slower", "not compared"
# What a case may be marked with, in the order of the tiles: the tile's words, and its tone.
MARKS: dict[str, tuple[str, Tone]] = {
    FAILURE: ("failures", "bad"),
    NEW_FAILURE: ("new failures", "bad"),
    REGRESSION: ("regressions", "bad"),
    MISSING: ("missing results", "bad"),
    FLAKY: ("flaky", "bad"),
    WAIVED: ("waived", "plain"),
    LOOKS_SLOWER: ("may be slower", "warn"),
    NOT_COMPARED: ("not compared", "warn"),
    SLOW_RANK: ("with a slow rank", "warn"),
    NEWLY_SKIPPED: ("newly skipped", "warn"),
    FIXED: ("fixed", "good"),
}


@dataclass(frozen=True)
class Headline:
    tone: Tone
    title: str


def marks_of(entry: Entry) -> Iterator[str]:
    """A waived case has none of the marks that make a night red."""
    record = entry.record
    if not record.attempt:
        yield MISSING
        return
    if record.waiver:
        yield WAIVED
    else:
        reasons = {FAILURE: entry.failed, REGRESSION: entry.regressed, FLAKY: record.is_flaky}
        reasons |= {LOOKS_SLOWER: entry.looks_slower, NOT_COMPARED: entry.is_not_compared}
        yield from (mark for mark, holds in reasons.items() if holds)
    # A new flake is counted as flaky only, so that new failures are a part of the failures.
    if entry.news in (NEWLY_SKIPPED, FIXED) or (entry.news == NEW_FAILURE and entry.failed):
        yield entry.news
    if (timing := record.valid_timing) and timing.slow_rank is not None:
        yield SLOW_RANK


def tally(entries: Iterable[Entry]) -> Counter[str]:
    """Counts statuses and marks."""
    return Counter(word for entry in entries for word in (entry.status, *marks_of(entry)))


def headline_of(merged: Merged) -> Headline:
    """It is red whenever `report --gate all` fails, and green only if nothing at all needs a look."""
    counts = tally(merged.entries)
    nouns = {FAILURE: FAILURE, REGRESSION: REGRESSION, MISSING: MISSING, FLAKY: "flaky case"}
    reasons = [counted(counts[mark], noun) for mark, noun in nouns.items() if counts[mark]]
    if counts[NEW_FAILURE]:
        reasons[0] += f" ({counts[NEW_FAILURE]:,} new)"
    if merged.gaps and not counts[MISSING]:
        reasons.append("results are missing or do not fit together")
    if merged.outdated_waivers:
        reasons.append(counted(len(merged.outdated_waivers), "outdated waiver"))
    if not merged.entries:
        return Headline("bad", "Red: no case has a result")
    if reasons:
        return Headline("bad", f"Red: {', '.join(reasons)}")
    if not (counts[Status.PASS.value] or counts[WAIVED]):
        cause = "inputs were saved, and nothing was judged" if counts[SAVED] else "every case was skipped"
        return Headline("plain", f"No verdict: {cause}")
    others = {WAIVED: "waived", Status.SKIP.value: "skipped", SAVED: "not judged"}
    passed = sum(entry.status == Status.PASS and not entry.record.waiver for entry in merged.entries)
    parts = [
        f"{passed:,} passed",
        *(f"{counts[key]:,} {word}" for key, word in others.items() if counts[key]),
    ]
    if merged.warnings or any(counts[mark] for mark, (_, tone) in MARKS.items() if tone == "warn"):
        return Headline("warn", f"Passed with warnings: {', '.join(parts)}")
    return Headline("good", f"Green: {', '.join(parts)}")
