"""Judges the timings of a run against those of an earlier one.

Each fused sample is divided by the cascade sample taken beside it, so that a change in the machine's own
speed cancels. A case is slower when a one-sided Mann-Whitney test finds these ratios larger than the
baseline's by more than the smallest effect, after Holm's correction for the number of cases. Its own
time must have grown by that much too, so that a faster cascade alone is no regression.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import numpy as np

from mc2_harness.errors import InputError
from mc2_harness.results.record import CaseRecord, RowKey, RunInfo, row_key
from mc2_harness.results.timing import SMALLEST_EFFECT, Change, Timing
from mc2_harness.results.timing_statistics import FEWEST_PAIRS, Times, figures_of

# The chance of any false "slower" in a whole run, and likewise of any false "faster".
FALSE_ALARM_RATE = 0.05
_BEYOND_DOUBT = 2.0


def compare_runs(
    baseline_records: Iterable[CaseRecord],
    records: Iterable[CaseRecord],
    smallest_effect: float = SMALLEST_EFFECT,
    cases: int = 0,
) -> dict[RowKey, Change]:
    """A change for each performance case of `records`. Refuses timings from unlike machines.

    When the records are only a part of their run, `cases` says how many the correction is for.
    """
    baseline = {(_name(each), each.fingerprint): each for each in _last_attempts(baseline_records).values()}
    names = {name for name, _ in baseline}
    changes: dict[RowKey, Change] = {}
    pairs: dict[RowKey, tuple[Timing, Timing]] = {}
    figures = {}
    for key, record in _last_attempts(records).items():
        earlier = baseline.get((_name(record), record.fingerprint))
        if _name(record) not in names:
            changes[key] = _not_compared("the baseline has no such case")
        elif earlier is None:
            changes[key] = _not_compared("the row has been edited since the baseline")
        elif not (before := earlier.valid_timing):
            changes[key] = _not_compared(f"no valid timing in the baseline ({earlier.status.value})")
        elif not (after := record.valid_timing):
            changes[key] = _not_compared(f"no valid timing in this run ({record.status.value})")
        else:
            refuse_unlike(earlier, record)
            pairs[key] = before, after
            changes[key] = Change(verdict="unchanged")
        if earlier and earlier.valid_timing:
            figures[key] = figures_of(earlier.valid_timing)
    changes |= _judge(pairs, smallest_effect, max(cases, len(pairs)))
    for key, of_baseline in figures.items():
        changes[key].baseline = of_baseline
    return changes


def refuse_unlike(baseline: RunInfo | CaseRecord, current: RunInfo | CaseRecord) -> None:
    for what, earlier in _machine(baseline).items():
        if earlier != (later := _machine(current)[what]):
            raise InputError(
                f"cannot compare timings: the baseline's {what} is {earlier}, but this run's is {later}"
            )


def _machine(source: RunInfo | CaseRecord) -> dict[str, object]:
    chip = source.chip if isinstance(source, RunInfo) else source.timing and source.timing.chip
    return {"device": source.device, "chip": chip, "world size": source.world_size}


def _last_attempts(records: Iterable[CaseRecord]) -> dict[RowKey, CaseRecord]:
    return {row_key(record): record for record in records if record.purpose == "performance" or record.timing}


def _name(record: CaseRecord) -> tuple[str, str, str]:
    """Neither moving a row nor moving its workbook changes it."""
    return record.op, record.sheet, record.case_name


def _not_compared(reason: str) -> Change:
    return Change(verdict="not compared", note=reason)


def _judge(
    pairs: Mapping[RowKey, tuple[Timing, Timing]], smallest_effect: float, cases: int
) -> dict[RowKey, Change]:
    limit = 1 + smallest_effect
    ratios = [(_controlled(earlier), _controlled(later)) for earlier, later in pairs.values()]
    slower = _holm([_chance_if_no_larger(later, earlier * limit) for earlier, later in ratios], cases)
    faster = _holm([_chance_if_no_larger(earlier, later * limit) for earlier, later in ratios], cases)
    changes = {}
    for index, (key, timings) in enumerate(pairs.items()):
        verdict: Literal["slower", "faster", "unchanged"]
        verdict = "slower" if slower[index] else "faster" if faster[index] else "unchanged"
        earlier, later = ratios[index]
        ratio = float(np.median(later) / np.median(earlier))
        notes = [_drift(*timings, limit)]
        # The part of the change that both the ratios and the fused times show.
        shared = float(np.median([1, ratio, timings[1].fused.median_us / timings[0].fused.median_us]))
        if 1 / limit <= shared <= limit and not 1 / limit <= ratio <= limit:
            verdict, ratio = "unchanged", shared
        if verdict == "unchanged" and not 1 / limit <= ratio <= limit:
            # Not even with every sample beyond all of the baseline's could the test have said otherwise.
            if math.comb(len(earlier) + len(later), len(later)) < cases / FALSE_ALARM_RATE:
                changes[key] = _not_compared(
                    f"too few samples to judge {ratio - 1:+.0%}: raise --time-budget"
                )
                continue
            notes.append("the change is larger than the smallest effect, but within the noise")
        if verdict != "unchanged" and any(timing.noisy for timing in timings):
            notes.append("the timings are noisy")
        changes[key] = Change(verdict=verdict, ratio=ratio, note="; ".join(filter(None, notes)))
    return changes


def _controlled(timing: Timing) -> Times:
    pairs = zip(timing.fused.samples_us, timing.cascade.samples_us, strict=False)
    return np.array([fused / cascade for fused, cascade in pairs])


def _chance_if_no_larger(samples: Times, others: Times) -> float:
    # Most cases end here, which spares a large night the slow test.
    if np.median(samples) <= np.median(others):
        return 1.0
    # Ranks ignore distance, so a slow case's few samples could never outweigh the correction of a large run.
    if min(len(samples), len(others)) >= FEWEST_PAIRS and samples.min() > _BEYOND_DOUBT * others.max():
        return 0.0
    from scipy.stats import mannwhitneyu

    return float(mannwhitneyu(samples, others, alternative="greater").pvalue)


def _holm(p_values: Sequence[float], cases: int) -> list[bool]:
    significant = [False] * len(p_values)
    for place, index in enumerate(np.argsort(p_values)):
        if not p_values[index] <= FALSE_ALARM_RATE / (cases - place):
            break
        significant[index] = True
    return significant


def _drift(earlier: Timing, later: Timing, limit: float) -> str:
    """The control hides a change that the two share, and makes one of its own look like the kernel's."""
    fused = later.fused.median_us / earlier.fused.median_us
    cascade = later.cascade.median_us / earlier.cascade.median_us
    figures = f"fused {fused - 1:+.0%}, cascade {cascade - 1:+.0%}"
    if cascade > limit and fused > cascade * limit:
        return f"both are slower ({figures}), but the fused kernel slowed down more"
    if min(fused, cascade) > limit:
        return f"both are slower ({figures}): the cause is the machine, or something that they share"
    return "" if 1 / limit <= cascade <= limit else f"the cascade changed too ({figures})"
