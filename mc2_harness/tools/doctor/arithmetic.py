"""Measures how the device's own matmul treats subnormals, the last bit of a sum, and overflow."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mc2_harness.cases.arithmetic import FLUSH, TRUNCATE
from mc2_harness.engine.workers import open_device
from mc2_harness.launch.channel import Json
from mc2_harness.launch.cluster import Cluster
from mc2_harness.launch.rank_context import RankContext
from mc2_harness.launch.worker import Handler
from mc2_harness.tools.doctor.causes import SEND_ARCHIVE, cause_of_error
from mc2_harness.tools.doctor.checkup import Checkup, Suspect

# Takes and gives host tensors.
Matmul = Callable[[Tensor, Tensor], Tensor]

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_SIDE, _K = 16, 1024
# A matmul adds in blocks and lanes of unknown sizes, so the terms are tried at several distances.
_DISTANCES = (1, 16, 64, 256)


class Arithmetic(NamedTuple):
    flushed: list[str]
    """The dtypes whose subnormal inputs or results become 0."""
    truncates: bool
    is_narrow: bool
    """Whether the accumulator holds fewer bits than fp32."""
    saturates: bool

    @property
    def words(self) -> tuple[str, ...]:
        return (FLUSH,) * bool(self.flushed) + (TRUNCATE,) * self.truncates

    def __str__(self) -> str:
        subnormals = f"flushes subnormal {', '.join(self.flushed)}" if self.flushed else "keeps subnormals"
        sums = "truncates sums" if self.truncates else "shows no truncation"
        overflow = "saturates" if self.saturates else "overflows to inf"
        flag = f"use --arithmetic {','.join(self.words)}" if self.words else "no --arithmetic is needed"
        return f"matmul {subnormals}, {sums}, and {overflow}: {flag}"


def measure(matmul: Matmul, dtypes: dict[str, torch.dtype] = _DTYPES) -> Arithmetic:
    is_narrow = any(_after_cancelling(matmul, 1.0, distance) != 1.0 for distance in _DISTANCES)
    # Three quarters of the last bit become 1 if the sum is rounded, and 0 if it is cut.
    loses_bit = any(_after_cancelling(matmul, 0.75, distance) == 0 for distance in _DISTANCES)
    return Arithmetic(
        flushed=[name for name, dtype in dtypes.items() if _flushes(matmul, dtype)],
        truncates=loses_bit and not is_narrow,
        is_narrow=is_narrow,
        saturates=_dot(matmul, torch.float16, [(2.0**10, 2.0**10)]) != float("inf"),
    )


def _flushes(matmul: Matmul, dtype: torch.dtype) -> bool:
    normal = torch.finfo(dtype).smallest_normal
    pairs = [(normal / 4, 16.0), (16.0, normal / 4), (normal, 0.25)]
    return any(_dot(matmul, dtype, [pair]) == 0 for pair in pairs)


def _after_cancelling(matmul: Matmul, bits: float, distance: int) -> float:
    """What is left of large + small - large. `bits` and the answer are in last bits of `large` in fp32."""
    large, last_bit = 1.5 * 2**10, 2.0**-13
    terms = [(large, 1.0), (bits * 2**-6, 2.0**-7), (-large, 1.0)]
    return _dot(matmul, torch.float16, terms, distance) / last_bit


def _dot(matmul: Matmul, dtype: torch.dtype, terms: list[tuple[float, float]], distance: int = 1) -> float:
    """One element of a product whose other terms are zero."""
    left, right = torch.zeros(_SIDE, _K, dtype=dtype), torch.zeros(_K, _SIDE, dtype=dtype)
    for index, (first, second) in enumerate(terms):
        left[:, index * distance], right[index * distance] = first, second
    return float(matmul(left, right)[0, 0])


def check_arithmetic(checkup: Checkup) -> None:
    config = checkup.config
    config.import_torch()

    def start(context: RankContext, setup: Json) -> Handler:
        device = open_device(config.device, context.local_rank)
        # The 310P has neither bf16 nor an fp32 matmul.
        dtypes = {"fp16": torch.float16} if device.chip == "310P" else _DTYPES

        def matmul(left: Tensor, right: Tensor) -> Tensor:
            return device.matmul(left.to(device.torch_device), right.to(device.torch_device)).cpu()

        return lambda task: [measure(matmul, dtypes), device.saturates]

    with Cluster(config.topology, start) as cluster:
        [outcome] = cluster.run(1, None, [None], config.timeout)
    if not (answer := outcome.results[0]):
        checkup.add("FAIL", outcome.message, *cause_of_error(outcome.message, Suspect.INSTALL))
        return
    conclude(checkup, Arithmetic(*answer[0]), expects_saturation=answer[1])


def conclude(checkup: Checkup, found: Arithmetic, expects_saturation: bool) -> None:
    checkup.known.arithmetic = found.words
    if found.words:
        advice = f"Give your runs --arithmetic {','.join(found.words)}, as the later steps do."
        checkup.add("WARN", "by default the verdict expects other arithmetic", Suspect.TOOL, advice)
    if found.is_narrow:
        what = "the device's matmul sums in fewer bits than fp32, which the verdict does not expect"
        checkup.add("FAIL", what, Suspect.TOOL, f"Use a named --standard for now. {SEND_ARCHIVE}")
    if found.saturates != expects_saturation:
        what = f"the verdict expects an overflow {'to' if expects_saturation else 'not to'} saturate"
        checkup.add("FAIL", what, Suspect.TOOL, f"Do not trust the cases that overflow. {SEND_ARCHIVE}")
    checkup.conclude(str(found))
