"""Servers for tests: network namespaces on one bridge, with no route to anywhere else."""

import contextlib
import shutil
import subprocess
from dataclasses import dataclass

import pytest


@dataclass(frozen=True)
class Host:
    pid: int
    address: str

    def command(self, *argv):
        """The command line that runs `argv` on this host."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", *map(str, argv)]

    def ip(self, *lines):
        subprocess.run(self.command("ip", "-batch", "-"), input="\n".join(lines), text=True, check=True)

    def unplug(self):
        """From now on its packets vanish, as if it had lost power."""
        self.ip("link set eth0 down")


@contextlib.contextmanager
def network_hosts(count):
    """Yields `count` hosts that reach each other through their eth0. Skips without the privilege."""
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        pytest.skip(f"network namespaces need {', '.join(missing)}")
    with contextlib.ExitStack() as stack:
        switch = Host(_hold_namespace(stack), "")
        switch.ip("link add bridge0 type bridge", "link set bridge0 up")
        hosts = [Host(_hold_namespace(stack), f"10.77.0.{index + 1}") for index in range(count)]
        for index, host in enumerate(hosts):
            switch.ip(
                f"link add port{index} type veth peer name eth0 netns {host.pid}",
                f"link set port{index} master bridge0 up",
            )
            host.ip("link set lo up", f"address add {host.address}/24 dev eth0", "link set eth0 up")
        yield hosts


def _hold_namespace(stack):
    """The namespace lives until its holder's input closes, so even a killed test run leaves none."""
    command = ["unshare", "--net", "sh", "-c", "echo ready; exec cat"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    holder = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
    if not holder.stdout.readline():
        pytest.skip(f"cannot make a network namespace: {holder.stderr.read().strip()}")
    return holder.pid
