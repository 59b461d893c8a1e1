"""A small user of Cluster. It follows the plan in its argument, and prints what happens as JSON lines."""

import ctypes
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from mc2_harness.cases.errors import InputError
from mc2_harness.launch.cluster import Cluster
from mc2_harness.launch.topology import Topology


class Refusal(Exception):
    pass


def total(value):
    tensor = torch.tensor([float(value)])
    dist.all_reduce(tensor)
    return tensor.item()


def throw(error):
    raise error


def compute_then_refuse(seat):
    deadline = time.monotonic() + 0.8
    while time.monotonic() < deadline:
        pass
    raise Refusal("no")


def compile_slowly(seat):
    with seat.pause_clock():
        time.sleep(1.5)


def exchange(seat):
    (dist.recv if seat.rank else dist.send)(torch.ones(1), 1 - seat.rank)


def hang_with_child(seat):
    subprocess.Popen(["sleep", "60"])
    Path(f"hanging-{seat.rank}").touch()
    time.sleep(60)


def exit_leaving_child(seat):
    if not os.fork():
        time.sleep(60)
    os._exit(7)


def print_everywhere(seat):
    print("from python 你好")
    ctypes.CDLL(None).printf(b"from C\n")


DEEDS = {
    "hang": lambda seat: time.sleep(60),
    "hang holding the interpreter": lambda seat: ctypes.PyDLL(None).sleep(60),
    "hang with a child": hang_with_child,
    "segfault": lambda seat: ctypes.string_at(0),
    "kill": lambda seat: os.kill(os.getpid(), signal.SIGKILL),
    "exit": exit_leaving_child,
    "die after the task": lambda seat: signal.setitimer(signal.ITIMER_REAL, 0.5),
    "raise": lambda seat: throw(ValueError("bad\nvalue")),
    "refuse": lambda seat: compute_then_refuse(seat) if seat.rank == 1 else throw(Refusal("no")),
    "reject": lambda seat: throw(InputError("card 1 is busy")),
    "port clash": lambda seat: throw(RuntimeError("HCCL failed to start\nEI0019: cannot bind")),
    "extra collective": lambda seat: dist.all_reduce(torch.ones(1), async_op=True),
    "exchange": exchange,
    "compile": compile_slowly,
    "print": print_everywhere,
    "flood": lambda seat: print("x" * 500_000, "the end"),
}


def misbehave(seat, task, moment):
    if moment in task and seat.rank in task["ranks"]:
        seat.phase(moment)
        DEEDS[task[moment]](seat)


def listening_addresses():
    sockets = [found for process in _family() for found in process.net_connections()]
    return sorted({found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN})


def _family():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def start(seat, setup):
    misbehave(seat, setup, "start")
    dist.init_process_group("gloo", store=seat.store, rank=seat.rank, world_size=seat.world_size)
    seat.watch(dist.group.WORLD)
    seat.announce([seat.rank, seat.local_rank, os.environ["GLOO_SOCKET_IFNAME"], torch.get_num_threads()])
    seat.on_exit(Path(f"exited-{os.getpid()}").touch)

    def handle(task):
        misbehave(seat, task, "before")
        seat.phase("sum")
        if seat.rank in task.get("absent", ()):
            return None
        result = {"total": total(seat.rank + 1), "upcoming": seat.upcoming, "echo": task.get("echo")}
        misbehave(seat, task, "after")
        return result

    return handle


def say(**fields):
    print(json.dumps(fields), flush=True)


def take_step(cluster, step):
    time.sleep(step.get("sleep", 0))
    tasks = [{**task, "echo": "x" * task["bytes"]} if "bytes" in task else task for task in step["tasks"]]
    try:
        for outcome in cluster.run(step["size"], step.get("setup", {}), tasks, step.get("timeout", 30)):
            say(name=step["name"], greetings=cluster.greetings, **dataclasses.asdict(outcome))
    except InputError as error:
        if not step.get("survive"):
            raise
        say(name=step["name"], error=str(error))


def main(plan):
    topology = Topology.detect(**plan.get("flags", {}))
    with Cluster(topology, start, plan.get("identity"), lambda error: isinstance(error, Refusal)) as cluster:
        if not topology.is_leader:
            return cluster.follow()
        try:
            for step in plan["steps"]:
                take_step(cluster, step)
            say(name="listening", addresses=listening_addresses())
        finally:
            time.sleep(plan.get("unwind_seconds", 0))
            Path("unwound").touch()
        cluster.finish(plan.get("status", 0))
    return plan.get("status", 0)


if __name__ == "__main__":
    try:
        sys.exit(main(json.loads(sys.argv[1])))
    except InputError as error:
        say(name="error", message=str(error))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
