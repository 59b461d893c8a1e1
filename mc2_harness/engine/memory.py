"""Refuses a case that cannot fit in this server's memory, before anything is allocated."""

from math import prod
from pathlib import Path

import psutil

from mc2_harness.engine.config import RunConfig
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.tracing import traits_of

# Of cgroups v2 and v1.
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
# Two calls' inputs, each also in the form that is copied to the device.
_INPUT_COPIES = 4
# Per output element: the calls and the cascade; or those, and the truth with its noise in float64.
_SAMPLED_BYTES, _FULL_BYTES = 10, 150
# The cpu device's own tensors are in host memory too, and it computes in fp32.
_CPU_INPUT_COPIES, _CPU_BYTES = 4, 24
# What a worker does not share with the process that forked it.
_WORKER_BYTES = 32 << 20


def available_bytes() -> int:
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit != "max")])


def needed_bytes(operator: Operator, config: RunConfig, full_truth: bool) -> int:
    """By one rank."""
    input_bytes = sum(prod(spec.shape) * spec.format.host.itemsize for spec in operator.inputs(0))
    # A case whose cells are not checked may have outputs of no size.
    if not config.scene.checks_cells:
        return _WORKER_BYTES + _INPUT_COPIES * input_bytes
    traits = traits_of(operator)
    per_element = _FULL_BYTES if full_truth or not traits.linear_in_columns else _SAMPLED_BYTES
    copies = _INPUT_COPIES
    if config.device == "cpu":
        copies, per_element = copies + _CPU_INPUT_COPIES, per_element + _CPU_BYTES
    if operator.changes_routing:  # up to twice as many calls
        copies += _INPUT_COPIES
    return _WORKER_BYTES + copies * input_bytes + per_element * traits.workload.output_elements


def memory_shortage(operator: Operator, config: RunConfig, full_truth: bool, available: int) -> str | None:
    local_ranks = config.topology.local_size(operator.ranks)
    needed = local_ranks * needed_bytes(operator, config, full_truth)
    if needed <= available:
        return None
    return (
        f"it needs about {needed / 2**30:,.1f} GiB of host memory for {local_ranks} ranks, "
        f"and {available / 2**30:,.1f} GiB are available"
    )
