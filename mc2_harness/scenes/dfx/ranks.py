"""Gives the kernel a row as it is written, with no golden. The leader judges what the ranks raise."""

from mc2_harness.devices.cpu_kernels.checks import enforce_documented_limits
from mc2_harness.results.record import Result, Status
from mc2_harness.scenes.settings import Settings
from mc2_harness.verdict.rank_case import RankCase

# What a rank raises in any other phase comes from the harness, and is no answer of the kernel's.
KERNEL_PHASES = ("fused", "compiling")


def run(case: RankCase, settings: Settings) -> Result:
    enforce_documented_limits(True)
    upload = case.upload(case.random_inputs(calibrated=False))
    # Ranks that start together refuse together, and their workers can be kept.
    case.group.meet()
    with case.on_device("fused"):
        case.fused(upload)
    return Result(status=Status.PASS)
