"""Refuses a case that cannot fit in this server's memory, before anything is allocated."""

from math import prod
from pathlib import Path

import psutil

from mc2_harness.engine.config import RunConfig
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.tracing import Workload, trace_on, traits_of
from mc2_harness.verdict.huge import is_huge

# Of cgroups v2 and v1.
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
# Two calls' inputs, each also in the form that is copied to the device.
_INPUT_COPIES = 4
# Per output element: the calls and the cascade; or those, and the truth with its noise in float64.
_SAMPLED_BYTES, _FULL_BYTES = 10, 150
# The cpu device's own tensors are in host memory too, and it computes in fp32.
_CPU_INPUT_COPIES, _CPU_BYTES = 4, 24
# A huge case holds one output at a time.
_HUGE_BYTES, _HUGE_CPU_BYTES = 4, 6
# What a worker does not share with the process that forked it.
_WORKER_BYTES = 32 << 20


def available_bytes() -> int:
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit != "max")])


def memory_shortage(operator: Operator, config: RunConfig, full_truth: bool, available: int) -> str | None:
    local_ranks = config.topology.local_size(operator.ranks * operator.subgroups)
    if not config.scene.checks_cells:  # its outputs may have no size
        input_bytes = sum(prod(spec.shape) * spec.format.host.itemsize for spec in operator.inputs(0))
        needed = local_ranks * (_WORKER_BYTES + _INPUT_COPIES * input_bytes)
    else:
        needed = local_ranks * _needed_bytes(operator, traits_of(operator).workload, config, full_truth)
        if available < needed < local_ranks * available:  # routing may leave some ranks idle
            workloads = (trace_on(operator, rank % operator.ranks)[1] for rank in range(local_ranks))
            needed = sum(_needed_bytes(operator, each, config, full_truth) for each in workloads)
    if needed <= available:
        return None
    return (
        f"it needs about {needed / 2**30:,.1f} GiB of host memory for {local_ranks} ranks, "
        f"and {available / 2**30:,.1f} GiB are available"
    )


def _needed_bytes(operator: Operator, workload: Workload, config: RunConfig, full_truth: bool) -> int:
    """By one rank."""
    if full_truth or not traits_of(operator).linear_in_columns:
        per_element, on_cpu = _FULL_BYTES, _CPU_BYTES
    elif config.scene.purpose == "precision" and is_huge(operator):
        per_element, on_cpu = _HUGE_BYTES, _HUGE_CPU_BYTES
    else:
        per_element, on_cpu = _SAMPLED_BYTES, _CPU_BYTES
    copies = _INPUT_COPIES * (2 if operator.changes_routing else 1)  # up to twice as many calls
    if config.device == "cpu":
        copies, per_element = copies + _CPU_INPUT_COPIES, per_element + on_cpu
    return _WORKER_BYTES + copies * workload.input_bytes + per_element * workload.output_elements
