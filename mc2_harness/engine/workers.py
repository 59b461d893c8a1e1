"""Starts workers that can run cases, and hands each task to a function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from mc2_harness.cases.case import Case
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.cpu import Cpu
from mc2_harness.devices.device import Device
from mc2_harness.devices.graph import import_compiler
from mc2_harness.devices.host_memory import keep_freed_memory
from mc2_harness.devices.kernels import KernelSource, read_replacements
from mc2_harness.devices.npu import Npu
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.hccl_buffer import apply_buffer_size
from mc2_harness.launch.channel import Json
from mc2_harness.launch.cluster import Cluster
from mc2_harness.launch.rank_context import RankContext
from mc2_harness.op_interface.extras import entries_of
from mc2_harness.op_interface.layout import Layout
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import placed
from mc2_harness.results.ascend_logs.codes import is_refusal
from mc2_harness.verdict.rank_case import Rank


@dataclass(frozen=True)
class Worker:
    """What a task's function is given, beside the task."""

    rank: Rank
    context: RankContext
    config: RunConfig

    def operator_of(self, task: Json) -> Operator:
        operator = self.config.operators[task["op"]].from_row(Case.model_validate(task["case"]))
        return placed(operator, self.context.world_size, task["ep"], task["tp"])


def task_of(operator: Operator, case: Case) -> dict[str, Json]:
    """What `Worker.operator_of` reads. `operator` is the case, parsed and placed."""
    return {
        "op": operator.name,
        "case": case.model_dump(),
        "ep": operator.ep_size or 0,
        "tp": operator.tp_size or 0,
    }


def flags_to_keep(config: RunConfig) -> str:
    """Those that decide which kernel a failure was of, and how it was judged."""
    kernels = f"--kernels {config.kernels.name}" if config.kernels else "no --kernels"
    standard = f" --standard {config.standard}" if config.standard else ""
    return f"--device {config.device} --scene {config.scene.name}{standard} and {kernels}"


def open_ranks(
    config: RunConfig,
    handle: Callable[[Worker, Json], Json],
    identity: Mapping[str, Json] | None = None,
    show: Callable[[str], None] | None = None,
) -> Cluster:
    """Run tasks with a Layout as the setup."""

    def start(context: RankContext, setup: Json) -> Callable[[Json], Json]:
        worker = Worker(_join(context, Layout(*setup), config), context, config)

        def run(task: Json) -> Json:
            worker.rank.kernel_group.after_case.close()
            return handle(worker, task)

        return run

    # Done before the fork, so that no worker repeats it at each start.
    _ = config.operators
    if config.scene.graph:
        import_compiler(config.device)
    return Cluster(
        config.topology, start, identity, keeps_workers=lambda error: is_refusal(str(error)), show=show
    )


def open_device(name: str, local_rank: int) -> Device:
    return Npu(local_rank) if name == "npu" else Cpu()


def _join(context: RankContext, layout: Layout, config: RunConfig) -> Rank:
    keep_freed_memory()
    size, ep, tp, subgroups, owner, buffer_mb = layout
    apply_buffer_size(buffer_mb)
    context.phase("opening the device")
    device = open_device(config.device, context.local_rank)
    context.phase("connecting")
    carrier = Cpu() if config.scene.reads_files else device
    kernel_group = Group.connect(carrier, context.store, context.rank, size, ep, tp, subgroups)
    # Some kernels use the default communicator whichever they are given, so it is the cascade that moves.
    group = kernel_group.twin(ep, tp) if owner else kernel_group
    for each in (kernel_group, kernel_group.ep, kernel_group.tp):
        context.watch(each.on_device, is_tested=True)
    context.watch(group.on_device)
    context.watch(group.on_host)
    context.phase("loading kernels")
    entries = entries_of(config.operators.values())
    kernels = KernelSource(device, read_replacements(config.kernels, entries) if config.kernels else {})
    context.announce(
        {
            "chip": device.chip,
            "model": device.model,
            "graph": config.scene.graph,
            "versions": device.versions(),
            "replaced": sorted(kernels.replaced),
        }
    )
    return Rank(
        device,
        group,
        kernel_group,
        kernels,
        context.phase,
        context.pause_clock,
        config.scene.graph,
        begin_call=context.begin_call,
    )
