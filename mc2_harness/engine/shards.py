"""Cuts a run's cases into parts of about equal cost, in the same way on every machine."""

import heapq
import zlib
from collections.abc import Sequence
from dataclasses import replace

from mc2_harness.engine.planned import DEFAULT_WORLD_SIZE, Planned, place
from mc2_harness.op_interface.placement import ranks_wanted
from mc2_harness.op_interface.tracing import traits_of

# Roughly nanoseconds of a host's time. Only their ratios matter.
_PER_CASE = 50_000_000
_PER_INPUT_BYTE = 5
_PER_OUTPUT_ELEMENT = 20
_MULTIPLICATIONS_PER_UNIT = 1000


def estimated_cost(case: Planned) -> int:
    """Of a case that is not placed yet. It depends on the row alone, so that all servers agree."""
    wanted = case.operator and ranks_wanted(case.operator)
    placed = place(replace(case), wanted or DEFAULT_WORLD_SIZE)
    if placed.early_result or placed.operator is None:
        return _PER_CASE
    input_bytes, outputs, multiplications = traits_of(placed.operator).workload
    moving = _PER_INPUT_BYTE * input_bytes + _PER_OUTPUT_ELEMENT * outputs
    return _PER_CASE + moving + multiplications // _MULTIPLICATIONS_PER_UNIT


def shard_of(cases: Sequence[Planned], index: int, count: int) -> list[Planned]:
    """From the most costly down, each case goes to the shard with the least so far. Their order is kept."""
    keys = [
        (
            -estimated_cost(case),
            case.given.op,
            case.given.origin.sheet,
            case.given.origin.number,
            case.given.fingerprint,
            position,
        )
        for position, case in enumerate(cases)
    ]
    keys.sort()
    loads = [(0, shard) for shard in range(min(count, len(cases)))]
    # Otherwise the server that runs shard 0 of every sheet would get the most costly case of each.
    turn = zlib.crc32("".join(key[1] + key[2] for key in keys[:1]).encode())
    own = []
    for negative_cost, *_, position in keys:
        load, shard = loads[0]
        heapq.heapreplace(loads, (load - negative_cost, shard))
        if (shard + turn) % len(loads) == index:
            own.append(position)
    return [cases[position] for position in sorted(own)]
