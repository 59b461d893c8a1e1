"""How long do the fused kernel and the cascade take? One rank's part in a round of sampling."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mc2_harness.devices.device import Device, Kernel
from mc2_harness.devices.kernels import Kernels
from mc2_harness.results.timing_statistics import FEWEST_PAIRS, Work
from mc2_harness.scenes.performance.cpu_timer import CpuTimer
from mc2_harness.scenes.performance.timer import Contender, Contest, Readings, Timer
from mc2_harness.scenes.performance.work import count_work
from mc2_harness.verdict.rank_case import RankCase
from mc2_harness.verdict.uploads import Upload

WARM_UP_PAIRS = 3


@dataclass
class Turn:
    """What one rank found for one case in one round."""

    fused: Readings
    cascade: Readings
    work: Work
    seconds: float


def timer_for(device: Device, out: Path) -> Timer:
    if device.name == "cpu":
        return CpuTimer()
    from mc2_harness.scenes.performance.npu_timer import NpuTimer

    return NpuTimer(out / "Profiling_Result_shared")


def take_turn(
    case: RankCase, timer: Timer, traces: tuple[Path, Path], pairs: int, seconds: float, is_first: bool
) -> Turn:
    """Samples so many pairs, or as many as fit in the seconds. The readings are whole when the round ends.

    The inputs are made anew for each turn, so a round of any size holds only one case's on the device.
    """
    upload = Upload(case.specs, case.random_inputs(), case.device, guard=None)
    clocked_us: dict[str, float] = {}
    case.eager_kernels = Kernels(partial(_clocked, case, clocked_us), case.device.chip)
    contest = Contest(
        fused=Contender(partial(case.fused, upload), Readings(traces[0]), clocked_us),
        cascade=Contender(partial(case.cascade, upload, timed=True), Readings(traces[1])),
    )
    with case.on_device("cascade"):
        work = count_work(case, upload)
    affordable = int(seconds / _warm_up(case, contest, seconds))
    if is_first:
        case.rank.phase("profiling")
        timer.inspect(contest, max(FEWEST_PAIRS, affordable // 2))
    case.rank.phase("timing")
    taken = timer.sample(contest, max(FEWEST_PAIRS, min(pairs, affordable)))
    return Turn(contest.fused.readings, contest.cascade.readings, work, taken)


def _clocked(case: RankCase, totals_us: dict[str, float], name: str) -> Kernel:
    kernel = case.find_kernel(name)

    def call(*arguments: object, **keywords: object) -> object:
        start = time.perf_counter()
        outputs = kernel(*arguments, **keywords)
        totals_us[name] = totals_us.get(name, 0) + (time.perf_counter() - start) * 1e6
        return outputs

    return kernel if isinstance(kernel, type) else call


def _warm_up(case: RankCase, contest: Contest, seconds: float) -> float:
    """Returns the seconds that a pair takes, the same on every rank."""
    fastest = float("inf")
    for _ in range(WARM_UP_PAIRS):
        start = time.perf_counter()
        with case.on_device("warming up"):
            for contender in contest.interleaved(1):
                contender.call()
        fastest = min(fastest, max(case.group.share(time.perf_counter() - start)))
        if fastest * FEWEST_PAIRS > seconds:
            break
    return fastest
