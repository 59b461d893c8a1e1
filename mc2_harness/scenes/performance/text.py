"""How timings read on a terminal."""

from collections import Counter
from collections.abc import Iterable, Iterator

from mc2_harness.results.files import printable
from mc2_harness.results.record import CaseRecord
from mc2_harness.results.timing import Change, Measurement, Timing
from mc2_harness.results.wording import describe_limit, describe_slow_rank

NOTHING_TO_COMPARE = "nothing to compare: no case has valid timings of the same row in both runs"


def describe_timing(timing: Timing) -> Iterator[str]:
    from mc2_harness.results.timing_statistics import figures_of

    yield f"fused   {_describe_measurement(timing.fused)}"
    if timing.kernels_together_us:
        parts = {**timing.kernels_us, "together": timing.kernels_together_us}
        yield " " * 8 + ", ".join(f"{name} {time:,.1f} us" for name, time in parts.items())
    yield f"cascade {_describe_measurement(timing.cascade)}"
    samples = len(timing.fused.samples_us)
    if not timing.valid:
        yield "the timing is not valid, because the result is wrong"
        return
    mask_rate = f", mask rate {timing.mask_rate:.2f}" if timing.fused.tflops else ""
    noisy = ", still noisy when sampling had to stop" if timing.noisy else ""
    low, _, high = figures_of(timing).speed_up
    speed_up = f"speed-up {timing.speed_up:.2f} ({low:.2f} to {high:.2f})"
    yield f"{speed_up}{mask_rate}, {samples} samples each{noisy}"
    if limit := describe_limit(timing):
        yield limit
    if slow_rank := describe_slow_rank(timing):
        yield slow_rank
        measured = timing.cascade if timing.slow_in == "cascade" else timing.fused
        yield f"  each rank's whole call:  {_list_times(measured.rank_medians_us)}"
        yield f"  outside its collectives: {_list_times(measured.rank_own_us)}"
    if timing.change:
        yield f"against the baseline: {timing.change}"


def _describe_measurement(measured: Measurement) -> str:
    parts = [f"{measured.median_us:,.1f} us +-{measured.uncertainty:.1%}", f"{measured.memory_mb:,.2f} MB"]
    if measured.tflops:
        parts.append(f"{measured.tflops:.3g} TFLOP/s")
    if measured.bus_gb_per_s:
        parts.append(f"bus {measured.bus_gb_per_s:.3g} GB/s")
    return ", ".join(parts)


def _list_times(times: Iterable[float]) -> str:
    return ", ".join(f"{rank}: {time:,.1f} us" for rank, time in enumerate(times))


def describe_slow_ranks(records: Iterable[CaseRecord]) -> Iterator[str]:
    timings = [timing for record in records if (timing := record.valid_timing)]
    for rank, cases in Counter(timing.slow_rank for timing in timings).most_common():
        if rank is not None:
            yield f"slow rank: rank {rank}, in {cases} of {len(timings)} timed case(s)"


def describe_case_change(record: CaseRecord, change: Change) -> str:
    return printable(f"{record.op}  case {record.case_number}  {record.case_name}  {change}")


def count_changes(changes: Iterable[Change]) -> str:
    counts = Counter(change.verdict for change in changes)
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
