"""One-sided writes through MemFabric's TransferEngine."""

import contextlib
import importlib
import os
import socket
import time
from functools import partial

import psutil
from torch import Tensor

from mc2_harness.devices.communicators import Group
from mc2_harness.errors import InputError
from mc2_harness.launch.rank_context import RankContext
from mc2_harness.launch.topology import LOOPBACK, Topology
from mc2_harness.tools.link.figures import KIB, Direction
from mc2_harness.tools.link.settings import DATA_OP_TYPES
from mc2_harness.tools.link.transport import Write

_LOG_ERRORS_ONLY = 3
_REGISTRATION_SECONDS = 20


class MemFabricTransport:
    """An engine keeps the role that it starts with, so one of these serves one route."""

    def __init__(
        self,
        context: RankContext,
        topology: Topology,
        world: Group,
        memory: Tensor,
        data_op_type: str,
        route: Direction,
    ) -> None:
        self._context = context
        self._memory = memory
        self._is_sender = context.rank == route.sender
        self._data_op_type = DATA_OP_TYPES[data_op_type]
        self._is_connected = False
        self._session, store = _free_addresses(_own_address(topology), 2)
        ends = world.share({"session": self._session, "store": store, "memory": memory.data_ptr()})
        self._store_url = f"tcp://{ends[route.sender]['store']}"
        self._receiver = ends[route.receiver]

    def connect(self, route: Direction) -> None:
        if self._is_connected:
            return
        try:
            library = importlib.import_module("memfabric_hybrid")
        except (ImportError, OSError) as error:
            raise InputError(
                f"memfabric_hybrid does not load: {error}. It comes with `pip install 'mc2-test[memfabric]'`"
            ) from error
        library.set_log_level(_LOG_ERRORS_ONLY)
        if self._is_sender:
            _require_started("create_config_store", library.create_config_store(self._store_url))
        self._meet("store")
        self._engine = engine = library.TransferEngine()
        role = "Prefill" if self._is_sender else "Decode"
        way = getattr(library.TransDataOpType, self._data_op_type)
        status = engine.initialize(self._store_url, self._session, role, self._context.local_rank, way)
        _require_started("initialize", status, " It needs an NPU and a driver that it supports.")
        self._context.on_exit(engine.unInitialize)
        self._context.on_exit(engine.destroy)
        _require_started(
            "register_memory", engine.register_memory(self._memory.data_ptr(), len(self._memory))
        )
        self._meet("memory")
        self._await_registration(self.prepare(route, 0, range(0, KIB, KIB)))
        self._is_connected = True

    def thread(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def prepare(self, route: Direction, thread: int, offsets: range) -> Write:
        if not self._is_sender:
            return lambda: None
        session, size = self._receiver["session"], offsets.step
        sources = [self._memory.data_ptr() + offset for offset in offsets]
        targets = [self._receiver["memory"] + offset for offset in offsets]
        call = (
            partial(self._engine.transfer_sync_write, session, sources[0], targets[0], size)
            if len(offsets) == 1
            else partial(
                self._engine.batch_transfer_sync_write, session, sources, targets, [size] * len(offsets)
            )
        )

        def write() -> None:
            if status := call():
                raise ConnectionError(f"MemFabric's write returned {status}")

        return write

    def _meet(self, step: str) -> None:
        self._context.store.set(f"memfabric/{step}/{self._is_sender}", "ready")
        self._context.store.wait([f"memfabric/{step}/{not self._is_sender}"])

    @staticmethod
    def _await_registration(write: Write) -> None:
        """The sender learns of the receiver's memory some seconds late. Until then its writes fail."""
        deadline = time.monotonic() + _REGISTRATION_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(ConnectionError):
                return write()
            time.sleep(0.2)
        return write()


def _require_started(call: str, status: int, advice: str = "") -> None:
    if status:
        raise InputError(f"MemFabric cannot start: {call} returned {status}.{advice}")


def _own_address(topology: Topology) -> str:
    if topology.server_num == 1:
        return LOOPBACK
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    for found in psutil.net_if_addrs().get(interface, []):
        if found.family == socket.AF_INET:
            return found.address
    raise InputError("MemFabric needs an IPv4 address: set GLOO_SOCKET_IFNAME to an interface that has one")


def _free_addresses(host: str, count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((host, 0))) for _ in range(count)]
        return [f"{host}:{listener.getsockname()[1]}" for listener in listeners]
