"""Deals a hunt's cases into batches, because the workers restart whenever the groups of ranks change."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice

from mc2_harness.cases.case import Case
from mc2_harness.devices.choice import CHIPS
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.planned import Planned, parse, place
from mc2_harness.errors import InputError
from mc2_harness.op_interface.limits import Target
from mc2_harness.op_interface.objections import why_not_to_try
from mc2_harness.op_interface.operator import Operator
from mc2_harness.results.record import Result, Status
from mc2_harness.tools.hunt.stream import Stream

_FIRST_BATCH, _LARGEST_BATCH = 8, 256
# A batch in subgroups has this many times fewer cases.
_FEWER_IN_SUBGROUPS = 4


def drawn_cases(
    op: type[Operator], config: RunConfig, ranks: int, target: Target, seed: int
) -> Iterator[Planned]:
    """Without end. Unless --subgroups fixes their number, two subgroups take turns with the whole world."""
    usual = config.subgroups or 1
    if ranks % usual:
        raise InputError(f"{ranks} ranks do not split into {usual} equal subgroups")
    chips = [target.chip] if target.chip and target.family in CHIPS else []
    streams = {usual: iter(Stream(op, ranks // usual, chips, seed, target.cann))}
    if not config.subgroups and ranks % 2 == 0:
        with suppress(InputError):  # the operator does not take half as many ranks
            streams[2] = iter(Stream(op, ranks // 2, chips, seed + 1, target.cann))
    numbers = count(1)
    for turn in count():
        size = min(_FIRST_BATCH << turn, _LARGEST_BATCH)
        for subgroups, stream in streams.items():
            batch = (
                cells | {"subgroups": subgroups if subgroups > 1 else None} | config.overrides
                for cells in islice(stream, size if subgroups == usual else size // _FEWER_IN_SUBGROUPS)
            )
            for cells in (
                sorted(batch, key=lambda cells: str(cells.get("tp_size"))) if op.uses_groups else batch
            ):
                named = cells | {"case_name": f"{cells['case_name']}_{next(numbers)}"}
                case = place(parse(op, Case.of(named, op=op.name)), ranks)
                if (
                    case.operator
                    and not case.early_result
                    and (reason := why_not_to_try(case.operator, target))
                ):
                    case.early_result = Result(status=Status.SKIP, message=reason)
                yield case
