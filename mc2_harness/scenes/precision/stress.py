"""Many calls back to back, with fresh data and one rank late each time: what a race between calls needs."""

import time
from itertools import count

from mc2_harness.results.record import Result, Status
from mc2_harness.verdict.calls import Call, call_in_a_row, method_for
from mc2_harness.verdict.judge import judge
from mc2_harness.verdict.rank_case import RankCase

DELAY_SECONDS = 0.02
# A burst's inputs and outputs are all alive at once.
_BURST_BYTES = 256 << 20
_LONGEST_BURST = 64


def stress(case: RankCase, like: Call, calls: int) -> tuple[Result, list[Call]] | None:
    """The verdict on the first burst that fails, with its calls. Probes are used, as they check cheaply."""
    assert like.cascade is not None
    input_bytes, output_elements, _ = case.traits.workload
    burst_length = min(max(_BURST_BYTES // (2 * input_bytes + 4 * output_elements + 1), 2), _LONGEST_BURST)
    turns = count()

    def delay_one_rank() -> None:
        if next(turns) % case.group.size == case.group.rank:
            time.sleep(DELAY_SECONDS)

    for start in range(0, calls, burst_length):
        numbers = range(start, min(start + burst_length, calls))
        routed = {number: case.in_round(1 + number) for number in numbers}
        uploads = [each.upload(each.probe_inputs(call=2 + number)) for number, each in routed.items()]
        burst = call_in_a_row(case, uploads, like.cascade, delay_one_rank)
        result = judge(case, burst, method_for(case))
        if result.status is not Status.PASS:
            result.message = f"under stress, in calls {numbers[0] + 1}-{numbers[-1] + 1}: {result.message}"
            return result, burst
    return None
