"""Times and checks the collectives that the operators use."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mc2_harness.devices import collectives
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.device import Device
from mc2_harness.results.timing_statistics import Collective
from mc2_harness.tools.link.bursts import CorruptData, Timed, first_difference, microseconds, time_bursts
from mc2_harness.tools.link.figures import size_text
from mc2_harness.tools.link.settings import COLLECTIVE_BURST_BYTES, MOST_CALLS

_WORD = 4
_CALLS: dict[Collective, Callable[..., Any]] = {
    "all_reduce": lambda output, _, group: collectives.all_reduce(output, group),
    "all_gather": collectives.all_gather,
    "reduce_scatter": collectives.reduce_scatter,
    "all_to_all": collectives.all_to_all,
}
COLLECTIVES = tuple(_CALLS)


def divisible_size(size: int, ranks: int) -> int:
    """The nearest size below that gives every rank whole words."""
    return max(size // (_WORD * ranks), 1) * _WORD * ranks


def input_and_output(name: Collective, size: int, rank: int, ranks: int) -> tuple[Tensor, Tensor]:
    """What a rank gives and must get. Integers, because no rounding may hide a wrong bit.

    Rank r holds base + r * step, so each rank works out the result alone. A sum over 1024 ranks fits.
    """
    random, shape = np.random.default_rng(0), (ranks, size // _WORD // ranks)
    base, step = (torch.from_numpy(random.integers(1, top, shape, dtype=np.int32)) for top in (2**20, 2**10))
    own = base + rank * step
    if name in ("all_gather", "all_to_all"):
        row = 0 if name == "all_gather" else rank
        received = base[row] + torch.arange(ranks, dtype=torch.int32)[:, None] * step[row]
        return (own[0] if name == "all_gather" else own).flatten(), received.flatten()
    total = ranks * base + ranks * (ranks - 1) // 2 * step
    return own.flatten(), (total if name == "all_reduce" else total[rank]).flatten()


def measure_collective(device: Device, world: Group, name: Collective, size: int, budget: float) -> Timed:
    """`size` is the larger of a rank's input and output."""
    given, expected = (
        tensor.to(device.torch_device) for tensor in input_and_output(name, size, world.rank, world.size)
    )

    def burst(count: int) -> Timed:
        outputs = [
            given.clone() if name == "all_reduce" else torch.zeros_like(expected) for _ in range(count)
        ]
        device.synchronize()
        world.meet()  # the ranks start together
        marks = [microseconds()]
        for output in outputs:
            _CALLS[name](output, given, group=world.on_device)
            device.synchronize()
            marks.append(microseconds())
        world.meet()  # and none checks while another is still being timed
        for output in outputs:
            if difference := first_difference(output, expected):
                raise CorruptData(f"{_place(name, size, world, difference.offset)}: {difference}")
        return Timed(marks[-1] - marks[0], np.diff(marks).tolist())

    room = max(COLLECTIVE_BURST_BYTES // size, 1)
    return time_bursts(burst, lambda own: min(world.share(own)), room=room, most=MOST_CALLS, budget=budget)


def _place(name: Collective, size: int, world: Group, offset: int) -> str:
    if name in ("all_reduce", "reduce_scatter"):
        return f"{name} of {size_text(size)}, rank {world.rank}'s sum, offset {offset}"
    sender, within = divmod(offset, size // world.size)
    return f"{name} of {size_text(size)}, rank {sender} -> rank {world.rank}, block {sender}, offset {within}"
