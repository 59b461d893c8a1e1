"""The process of one rank: it starts once, then runs task after task."""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.distributed import PrefixStore

from mc2_harness.errors import InputError
from mc2_harness.launch.bounds import Bounds
from mc2_harness.launch.channel import Channel, Json, Message, encode
from mc2_harness.launch.processes import flush_output
from mc2_harness.launch.rank_context import PhaseSlot, RankContext
from mc2_harness.launch.tcp_store import connect_store
from mc2_harness.launch.topology import Topology

TAIL_BYTES = 1 << 16
DUMP_AND_DIE = signal.SIGUSR1
# In a worker's output, the rest of this line labels what follows.
LABEL_MARK = b"\0\x1elabel "
Handler = Callable[[Json], Json]


@dataclass(frozen=True)
class Job:
    """What every worker of one process runs."""

    topology: Topology
    bounds: Bounds
    start: Callable[[RankContext, Json], Handler]
    keeps_workers: Callable[[BaseException], bool]


@dataclass(frozen=True)
class Network:
    """How this server's workers reach the others."""

    store_host: str
    store_port: int
    interface: str | None


def capture_output(output: int, stacks: int) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr = os.fdopen(1, "w", 1, "utf-8", "backslashreplace", closefd=False)
    faulthandler.enable(stacks)
    faulthandler.register(DUMP_AND_DIE, stacks, chain=True)


def _label_output(label: str) -> None:
    flush_output()
    os.write(1, LABEL_MARK + label.encode() + b"\n")


class WorkerProcess:
    def __init__(self, job: Job, rank: int, orders: Channel, probes: Channel, phase: PhaseSlot) -> None:
        self._job = job
        self._rank = rank
        self._orders = orders
        self._probes = probes
        self._phase = phase
        self._context: RankContext | None = None
        self._handler: Handler
        self._sending = threading.Lock()
        self._pid = os.getpid()

    def serve(self, network: Network, start: Message) -> None:
        threading.Thread(target=self._answer_probes, daemon=True).start()
        self._attempt(self._start, network, start)
        for order in self._orders:
            if order["kind"] == "stop" or not self._context:
                break
            if order["kind"] == "meet":
                self._attempt(self._context.meet_in, order["groups"])
            else:
                self._attempt(self._run, self._context, order)
        if self._context:
            self._context.exit_callbacks.close()

    def _start(self, network: Network, order: Message) -> Json:
        topology, size = self._job.topology, order["size"]
        local_rank = topology.local_rank(self._rank)
        os.environ.update(RANK=str(self._rank), LOCAL_RANK=str(local_rank), WORLD_SIZE=str(size))
        if network.interface:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", network.interface)
        _share_cores(topology, size)
        client = connect_store(network.store_host, network.store_port, self._job.bounds.start)
        store = PrefixStore(str(order["generation"]), client)
        label = _label_output if order["shows_output"] else lambda _: None
        self._context = RankContext(self._rank, size, local_rank, store, self._phase, self._notify, label)
        self._handler = self._job.start(self._context, order["setup"])
        return self._context.worker_info

    def _run(self, context: RankContext, order: Message) -> Json:
        context.begin_task(order["upcoming"])
        return self._handler(order["task"])

    def _attempt(self, action: Callable[..., Json], *arguments: object) -> None:
        try:
            result = self._in_this_process(action, *arguments)
            line = encode("report", state="returned", result=result, collectives=self._collectives())
        except BaseException as error:
            line = encode(
                "report",
                state="raised",
                exception_type=type(error).__name__,
                exception_text=str(error)[:TAIL_BYTES],
                stack=traceback.format_exc()[-TAIL_BYTES:],
                is_input_error=isinstance(error, InputError),
                keeps_worker=bool(self._job.keeps_workers(error)),
                collectives=self._collectives(),
            )
        flush_output()
        self._send(line)

    def _in_this_process(self, action: Callable[..., Json], *arguments: object) -> Json:
        """A process that a kernel has forked ends here. It must not go on as a second worker."""
        status = 1
        try:
            return action(*arguments)
        except SystemExit as error:
            status = error.code if isinstance(error.code, int) else int(error.code is not None)
            raise
        finally:
            if os.getpid() != self._pid:
                os._exit(status)

    def _notify(self, kind: str) -> None:
        self._send(encode(kind))

    def _send(self, line: bytes) -> None:
        with self._sending:
            self._orders.send_encoded(line)

    def _collectives(self) -> dict[str, int]:
        return self._context.collectives() if self._context else {}

    def _answer_probes(self) -> None:
        for probe in self._probes:
            frame = sys._current_frames()[threading.main_thread().ident or 0]
            stack = "".join(traceback.format_stack(frame))[-TAIL_BYTES:]
            del frame  # it would keep the task's tensors alive
            self._probes.send(
                "answer",
                serial=probe["serial"],
                stack=stack,
                phase=self._phase.read(),
                collectives=self._collectives(),
                cpu_seconds=time.process_time() - time.thread_time(),
            )


def _share_cores(topology: Topology, size: int) -> None:
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    set_by_torchrun = chosen == "1" and topology.torchrun_pid is not None
    share = len(os.sched_getaffinity(0)) // topology.local_size(size)
    torch.set_num_threads(max(int(chosen) if chosen.isdecimal() and not set_by_torchrun else share, 1))
