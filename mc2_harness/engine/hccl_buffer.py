"""Works out HCCL_BUFFSIZE before any rank starts. A communicator keeps the size that it began with."""

import os
from collections.abc import Sequence

from mc2_harness.engine.listener import Listener
from mc2_harness.engine.planned import Planned
from mc2_harness.op_interface.limits import Target
from mc2_harness.op_interface.placement import DEFAULT_BUFFER_MB, buffer_need

VARIABLE = "HCCL_BUFFSIZE"


def size_buffers(cases: Sequence[Planned], soc: str | None, listener: Listener) -> None:
    """Gives one size to all the cases that need a buffer, so that they can share their workers."""
    needs = [
        (*buffer_need(case.operator, Target(soc).family), case)
        for case in cases
        if case.operator and case.layout and case.layout.buffer_mb and not case.early_result
    ]
    if not needs:
        return
    most, chip, largest = max(needs, key=lambda need: need[0])
    size, given = max(most, DEFAULT_BUFFER_MB), os.environ.get(VARIABLE)
    for *_, case in needs:
        assert case.layout is not None
        case.layout = case.layout._replace(buffer_mb=size)
    reason = f"the case {largest.given.name} needs {most} MB on {chip}"
    if not given:
        listener.say(f"{VARIABLE} is set to {size}: {reason if size == most else 'no case needs more'}")
    elif not given.isdecimal() or int(given) < most:
        listener.warn(f"{VARIABLE}={given} is too small: {reason}. Raise it, or unset it")


def apply_buffer_size(size_mb: int) -> None:
    """In a worker, before it connects. The user's own value stays."""
    if size_mb and not os.environ.get(VARIABLE):
        os.environ[VARIABLE] = str(size_mb)
