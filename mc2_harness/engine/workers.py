"""Starts workers that can run cases, and hands each task to a function."""

import importlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from mc2_harness.cases.case import Case
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.cpu import Cpu
from mc2_harness.devices.device import Device
from mc2_harness.devices.graph import import_compiler
from mc2_harness.devices.host_memory import keep_freed_memory
from mc2_harness.devices.kernels import KernelSource, read_replacements
from mc2_harness.devices.npu import Npu
from mc2_harness.launch.channel import Json
from mc2_harness.launch.cluster import Cluster
from mc2_harness.launch.rank_context import RankContext
from mc2_harness.launch.topology import Topology
from mc2_harness.op_interface.layout import Layout
from mc2_harness.op_interface.loading import Operators
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import placed
from mc2_harness.results.ascend_logs.codes import is_refusal
from mc2_harness.scenes.settings import Settings
from mc2_harness.verdict.rank_case import Rank


@dataclass(frozen=True)
class Worker:
    """What a task's function is given, beside the task."""

    rank: Rank
    context: RankContext
    settings: Settings
    operators: Operators

    def operator_of(self, task: Json) -> Operator:
        row = self.operators[task["op"]].from_row(Case.model_validate(task["row"]))
        return placed(row, self.context.world_size, task["ep"], task["tp"])


def task_of(operator: Operator, row: Case) -> dict[str, Json]:
    """What `Worker.operator_of` reads. `operator` is the row, placed."""
    return {
        "op": operator.name,
        "row": row.model_dump(),
        "ep": operator.ep_size or 0,
        "tp": operator.tp_size or 0,
    }


def open_ranks(
    topology: Topology,
    settings: Settings,
    operators: Operators,
    handle: Callable[[Worker, Json], Json],
    identity: Mapping[str, Json] | None = None,
) -> Cluster:
    """Run tasks with a Layout as the setup."""

    def start(context: RankContext, setup: Json) -> Callable[[Json], Json]:
        worker = Worker(_join(context, Layout(*setup), settings, operators), context, settings, operators)
        return lambda task: handle(worker, task)

    _prepare_inheritance(settings)
    return Cluster(topology, start, identity, keeps_workers=lambda error: is_refusal(str(error)))


def _prepare_inheritance(settings: Settings) -> None:
    """Does once, before the fork, what every worker would otherwise repeat at every start."""
    importlib.import_module(f"mc2_harness.scenes.{settings.scene.action}")
    if settings.scene.graph:
        import_compiler(settings.device)
    if settings.scene.purpose == "determinism":
        torch.use_deterministic_algorithms(True)
        # Filling new tensors would hide that a kernel reads memory which it has not written.
        with suppress(ModuleNotFoundError):  # torch 2.1 has no such switch
            switches: Any = importlib.import_module("torch.utils.deterministic")
            switches.fill_uninitialized_memory = False


def _join(context: RankContext, layout: Layout, settings: Settings, operators: Operators) -> Rank:
    keep_freed_memory()
    context.phase("opening the device")
    device: Device = Npu(context.local_rank) if settings.device == "npu" else Cpu()
    context.phase("connecting")
    carrier = Cpu() if settings.scene.reads_files else device
    group = Group.connect(carrier, context.store, context.rank, context.world_size, layout.ep, layout.tp)
    for each in (group, group.ep, group.tp):
        context.watch(each.on_device)
    context.watch(group.on_host)
    context.phase("loading kernels")
    entries = {operator.entry for operator in operators.values()}
    kernels = KernelSource(device, read_replacements(settings.kernels, entries) if settings.kernels else {})
    context.announce(
        {"chip": device.chip, "versions": device.versions(), "replaced": sorted(kernels.replaced)}
    )
    return Rank(device, group, kernels, context.phase, context.pause_clock, settings.scene.graph)
