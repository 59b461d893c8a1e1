"""Calls are timed in bursts, each call with memory of its own, and checked between the bursts."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

FEWEST_CALLS = 3


class CorruptData(Exception):
    """What arrived is not what was sent."""


class Timed(NamedTuple):
    wall_us: float
    calls_us: list[float]


class Difference(NamedTuple):
    offset: int
    actual: int
    expected: int

    def __str__(self) -> str:
        return f"0x{self.actual:02x} in place of 0x{self.expected:02x}"


def microseconds() -> float:
    return time.perf_counter() * 1e6


def time_bursts(
    burst: Callable[[int], Timed], least: Callable[[int], int], *, room: int, most: int, budget: float
) -> Timed:
    """After one call of warm-up, runs `most` calls, or as many as the budget allows, `room` at a time.

    `least` gives the smallest of the numbers that the ranks pass to it, so that all make the same calls.
    """
    began = time.monotonic()
    burst(1)
    now = time.monotonic()
    deadline, seconds_each = now + budget, now - began
    wall, calls, done = 0.0, [], 0
    while count := least(
        min(room, most - done, max(int((deadline - now) / seconds_each), FEWEST_CALLS - done, 0))
    ):
        timed = burst(count)
        wall, done = wall + timed.wall_us, done + count
        calls += timed.calls_us
        began, now = now, time.monotonic()
        seconds_each = (now - began) / count
    return Timed(wall, calls)


def first_difference(actual: Tensor, expected: Tensor) -> Difference | None:
    """The first byte in which two flat tensors differ. They leave the device only if there is one."""
    if torch.equal(actual.view(torch.int32), expected.view(torch.int32)):
        return None
    found, wanted = (tensor.cpu().view(torch.uint8).numpy() for tensor in (actual, expected))
    offset = int((found != wanted).argmax())
    return Difference(offset, int(found[offset]), int(wanted[offset]))
