"""A rank's side of the link benchmark."""

from concurrent.futures import ThreadPoolExecutor

from mc2_harness.devices.communicators import Group
from mc2_harness.devices.cpu import Cpu
from mc2_harness.devices.device import Device
from mc2_harness.devices.npu import Npu
from mc2_harness.launch.channel import Json
from mc2_harness.launch.rank_context import RankContext
from mc2_harness.launch.topology import Topology
from mc2_harness.tools.link.arena import Arena
from mc2_harness.tools.link.collectives import measure_collective
from mc2_harness.tools.link.figures import Direction
from mc2_harness.tools.link.memfabric import MemFabricTransport
from mc2_harness.tools.link.settings import LinkSettings
from mc2_harness.tools.link.transfers import TimedTransfer
from mc2_harness.tools.link.transport import TorchTransport, Transport


class LinkWorker:
    """Its setup is the route that MemFabric is to serve, or None for torch.distributed."""

    def __init__(self, settings: LinkSettings, topology: Topology, context: RankContext, setup: Json) -> None:
        self._settings = settings
        context.phase("opening the device")
        self._device: Device = Npu(context.local_rank) if settings.device == "npu" else Cpu()
        self._arena = Arena(self._device, settings.arena_bytes)
        context.phase("connecting")
        carrier = Cpu() if setup else self._device
        self._world = world = Group.connect(carrier, context.store, context.rank, context.world_size, (), ())
        context.watch(world.on_device)
        self._transport: Transport = (
            MemFabricTransport(
                context, topology, world, self._arena.memory, settings.data_op_type, Direction(*setup)
            )
            if setup
            else TorchTransport(self._device, self._arena.memory, settings.threads)
        )
        self._pool = ThreadPoolExecutor(settings.threads)
        context.announce({"chip": self._device.chip, "server": topology.server_index})

    def __call__(self, task: Json) -> Json:
        if "collective" in task:
            return measure_collective(
                self._device, self._world, task["collective"], task["size"], self._settings.budget
            )
        route = Direction(*task["route"])
        if self._world.rank not in route:
            return None
        shape = task["size"], task["blocks"], task["threads"]
        transfer = TimedTransfer(self._world, self._arena, self._transport, self._pool, route, *shape)
        return transfer.measure(task["most"], self._settings.budget)
