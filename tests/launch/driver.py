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

from mc2_harness.errors import InputError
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


def compute_then_refuse(context):
    deadline = time.monotonic() + 0.8
    while time.monotonic() < deadline:
        pass
    raise Refusal("no")


def compile_slowly(context):
    with context.pause_clock():
        time.sleep(1.5)


def exchange(context):
    (dist.recv if context.rank else dist.send)(torch.ones(1), 1 - context.rank)


def hang_with_child(context):
    subprocess.Popen(["sleep", "60"])
    Path(f"hanging-{context.rank}").touch()
    time.sleep(60)


def exit_leaving_child(context):
    if not os.fork():
        time.sleep(60)
    os._exit(7)


def print_everywhere(context):
    print("from python 你好")
    ctypes.CDLL(None).printf(b"from C\n")


def fail_once(name, text):
    if not Path(name).exists():
        Path(name).touch()
        raise RuntimeError(text)


DEEDS = {
    "card not free": lambda context: fail_once("card", "EJ0001: the service did not start"),
    "port not free": lambda context: fail_once("port", "EJ0003: cannot bind"),
    "memory not free": lambda context: fail_once("memory", "EL0004: no memory"),
    "hang": lambda context: time.sleep(60),
    "hang holding the interpreter": lambda context: ctypes.PyDLL(None).sleep(60),
    "hang with a child": hang_with_child,
    "segfault": lambda context: ctypes.string_at(0),
    "kill": lambda context: os.kill(os.getpid(), signal.SIGKILL),
    "exit": exit_leaving_child,
    "die after the task": lambda context: signal.setitimer(signal.ITIMER_REAL, 0.5),
    "raise": lambda context: throw(ValueError("bad\nvalue")),
    "refuse": lambda context: compute_then_refuse(context) if context.rank == 1 else throw(Refusal("no")),
    "reject": lambda context: throw(InputError("card 1 is busy")),
    "port clash": lambda context: throw(RuntimeError("HCCL failed to start\nEI0019: cannot bind")),
    "extra collective": lambda context: dist.all_reduce(torch.ones(1), async_op=True),
    "exchange": exchange,
    "compile": compile_slowly,
    "print": print_everywhere,
    "flood": lambda context: print("x" * 500_000, "the end"),
}


def misbehave(context, task, moment):
    if moment in task and context.rank in task["ranks"]:
        context.phase(moment)
        DEEDS[task[moment]](context)


def listening_addresses():
    sockets = [found for process in _family() for found in process.net_connections()]
    return sorted({found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN})


def _family():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def start(context, setup):
    misbehave(context, setup, "start")
    dist.init_process_group("gloo", store=context.store, rank=context.rank, world_size=context.world_size)
    context.watch(dist.group.WORLD)
    context.announce(
        [context.rank, context.local_rank, os.environ["GLOO_SOCKET_IFNAME"], torch.get_num_threads()]
    )
    context.on_exit(Path(f"exited-{os.getpid()}").touch)

    def handle(task):
        misbehave(context, task, "before")
        context.phase("sum")
        if context.rank in task.get("absent", ()):
            return None
        result = {"total": total(context.rank + 1), "upcoming": context.upcoming, "echo": task.get("echo")}
        misbehave(context, task, "after")
        return result

    return handle


def say(**fields):
    print(json.dumps(fields), flush=True)


def take_step(cluster, step):
    time.sleep(step.get("sleep", 0))
    tasks = [{**task, "echo": "x" * task["bytes"]} if "bytes" in task else task for task in step["tasks"]]
    try:
        for outcome in cluster.run(step["size"], step.get("setup", {}), tasks, step.get("timeout", 30)):
            say(name=step["name"], worker_infos=cluster.worker_infos, **dataclasses.asdict(outcome))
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
