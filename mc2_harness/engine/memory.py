"""Refuses a case that cannot fit in this server's memory, before anything is allocated."""

from math import prod
from pathlib import Path

import psutil

from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.tracing import traits_of

# Of cgroups v2 and v1.
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
# Two calls' inputs, each also in the form that is copied to the device.
_INPUT_COPIES = 4
# Per output element: the two calls and the cascade; or those, and the truth with its noise in float64.
_SAMPLED_BYTES, _FULL_BYTES = 10, 150
# What a worker does not share with the process that forked it.
_WORKER_BYTES = 32 << 20


def available_bytes() -> int:
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit != "max")])


def memory_shortage(
    operator: Operator, local_ranks: int, full_truth: bool, available: int, with_outputs: bool = True
) -> str | None:
    """A case whose cells are not checked may have outputs of no size, so they can be left out."""
    input_bytes, output_bytes = (
        sum(prod(spec.shape) * spec.format.host.itemsize for spec in operator.inputs(0)),
        0,
    )
    if with_outputs:
        per_element = (
            _FULL_BYTES if full_truth or not traits_of(operator).linear_in_columns else _SAMPLED_BYTES
        )
        output_bytes = per_element * traits_of(operator).workload.output_elements
    needed = local_ranks * (_WORKER_BYTES + _INPUT_COPIES * input_bytes + output_bytes)
    if needed <= available:
        return None
    return (
        f"it needs about {needed / 2**30:,.1f} GiB of host memory for {local_ranks} ranks, "
        f"and {available / 2**30:,.1f} GiB are available"
    )
