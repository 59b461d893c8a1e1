"""Times calls on the CPU by the clock. A profiler slows small calls, so it watches separate ones."""

import gc
import json
import os
import time
from typing import Any

import torch.distributed as dist

# torch.profiler.profile wraps this class, and adds an import of the compiler: seconds on each rank.
from torch.autograd.profiler import profile, record_function

from mc2_harness.scenes.performance.call_time import CallTime, covered_us
from mc2_harness.scenes.performance.timer import MB, Contender, Contest, trace_name

Event = dict[str, Any]

CALL = "timed call"
MOST_PROFILED_CALLS = 20


class CpuTimer:
    def __init__(self) -> None:
        # Otherwise every rank prints each start and stop of the profiler.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")

    def inspect(self, contest: Contest, pairs: int) -> None:
        for contender in (contest.fused, contest.cascade):
            readings, events = contender.readings, _trace(contender, min(pairs, MOST_PROFILED_CALLS))
            for call in (event for event in events if event["name"] == CALL):
                end = call["ts"] + call["dur"]
                inside = [event for event in events if call["ts"] <= event["ts"] <= end]
                collectives = [
                    (event["ts"], min(end, event["ts"] + event["dur"]))
                    for event in inside
                    if event["name"].startswith("gloo:")
                ]
                readings.profiled.append(CallTime(call["dur"], covered_us(collectives)))
                readings.memory_mb = max(readings.memory_mb, _peak_bytes(inside) / MB)

    def sample(self, contest: Contest, pairs: int) -> float:
        began = time.perf_counter()
        gc.disable()
        try:
            for contender in contest.interleaved(pairs):
                contender.clocked_us.clear()
                dist.barrier()
                start = time.perf_counter()
                contender.call()
                contender.readings.samples_us.append((time.perf_counter() - start) * 1e6)
                contender.readings.kernels_us.append(dict(contender.clocked_us))
        finally:
            gc.enable()
        return time.perf_counter() - began

    def end_round(self) -> None:
        """The samples are there already."""


def _trace(contender: Contender, calls: int) -> list[Event]:
    """Saves a trace of the calls, and returns the events that we read, in time order."""
    with profile(use_kineto=True, profile_memory=True) as profiler:
        for _ in range(calls):
            dist.barrier()
            with record_function(CALL):
                contender.call()
    contender.readings.trace_folder.mkdir(parents=True, exist_ok=True)
    path = contender.readings.trace_folder / f"{trace_name()}.pt.trace.json"
    profiler.export_chrome_trace(str(path))
    events = json.loads(path.read_bytes())["traceEvents"]
    wanted = (event for event in events if event["name"].startswith((CALL, "gloo:", "[memory]")))
    return sorted(wanted, key=lambda event: event["ts"])


def _peak_bytes(events: list[Event]) -> int:
    """Goes by address: gloo's threads free blocks late, some of them in the next call and some unseen."""
    blocks: dict[int, int] = {}
    held = peak = 0
    for change in (event["args"] for event in events if event["name"] == "[memory]"):
        held -= blocks.pop(change["Addr"], 0)
        if change["Bytes"] > 0:
            blocks[change["Addr"]] = change["Bytes"]
            held += change["Bytes"]
        peak = max(peak, held)
    return peak
