"""Times calls on an NPU with torch_npu.profiler. A capture takes seconds, so a whole round shares one."""

import time
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
import torch_npu

from mc2_harness.scenes.performance.profiler_capture import END_MARKER, START_MARKER, TimedCall, split_capture
from mc2_harness.scenes.performance.timer import MB, Contest, trace_name

# A fused kernel's time includes its wait for the other ranks, and hosts issue it tens of microseconds apart.
# So filler kernels keep the device busy, for about 2 ms per call, while the host queues a burst of calls.
FILLER_ELEMENTS = 10**8
FILLERS_PER_CALL = 6
PAIRS_PER_BURST = 10


class NpuTimer:
    def __init__(self, captures: Path) -> None:
        self._captures = captures
        self._token = torch.ones(1).to("npu")
        self._filler = torch.empty(FILLER_ELEMENTS, dtype=torch.float16, device="npu")
        self._profiling = ExitStack()
        self._calls: list[TimedCall] = []

    def inspect(self, contest: Contest, pairs: int) -> None:
        for contender in (contest.fused, contest.cascade):
            torch_npu.npu.synchronize()
            torch_npu.npu.reset_peak_memory_stats()
            before = torch_npu.npu.memory_allocated()
            contender.call()
            torch_npu.npu.synchronize()
            contender.readings.memory_mb = (torch_npu.npu.max_memory_allocated() - before) / MB

    def sample(self, contest: Contest, pairs: int) -> float:
        if not self._calls:
            self._begin_round()
        began = time.perf_counter()
        for done in range(0, pairs, PAIRS_PER_BURST):
            self._burst(contest, min(PAIRS_PER_BURST, pairs - done))
        return time.perf_counter() - began

    def end_round(self) -> None:
        calls, self._calls = self._calls, []
        self._profiling.close()
        if calls:
            split_capture(self._capture, calls)

    def _begin_round(self) -> None:
        profiler = torch_npu.profiler
        self._capture = self._captures / trace_name()
        self._profiling.enter_context(
            profiler.profile(
                activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
                on_trace_ready=profiler.tensorboard_trace_handler(
                    str(self._capture), f"rank{dist.get_rank()}"
                ),
                profile_memory=True,
                # Simplification deletes op_summary*.csv.
                experimental_config=profiler._ExperimentalConfig(
                    profiler_level=profiler.ProfilerLevel.Level1, data_simplification=False
                ),
            )
        )

    def _burst(self, contest: Contest, pairs: int) -> None:
        for _ in range(FILLERS_PER_CALL * 2 * (pairs + 1)):
            self._filler.exp_()
        # The filler has emptied the caches.
        for contender in contest.interleaved(1):
            contender.call()
        for contender in contest.interleaved(pairs):
            # No rank's stream goes past this until all have reached it.
            dist.all_reduce(self._token, dist.ReduceOp.MAX)
            getattr(torch, START_MARKER)(self._token)
            issued = time.time()
            contender.call()
            self._calls.append(TimedCall(contender.readings, (issued * 1e6, time.time() * 1e6)))
            getattr(torch, END_MARKER)(self._token)
        torch_npu.npu.synchronize()
