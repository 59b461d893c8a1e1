"""torch's TCPStore, in which ranks meet to open their communicators.

torch asks the name server for the name of each address, and has no switch for that.
docs/troubleshooting.md tells what to do when the name server is slow.
"""

import os
import signal
import socket
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import TCPStore

from mc2_harness.launch.processes import Child
from mc2_harness.launch.topology import LOOPBACK

# libuv is the default since torch 2.4, but at first it could not take over a listening socket.
_BACKEND: dict[str, Any] = {"use_libuv": False} if "2.4" <= torch.__version__ < "2.13" else {}


def fork_store(listener: socket.socket) -> Child:
    """Serves from its own process, because a fork of a process with the server's threads deadlocks."""
    host, port = "::1" if listener.family == socket.AF_INET6 else LOOPBACK, listener.getsockname()[1]

    def serve() -> None:
        # The server warns about every worker that is killed.
        for descriptor in (1, 2):
            _silence(descriptor)
        _server = TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), **_BACKEND
        )
        signal.pause()

    return Child(serve, keep=[listener])


def connect_store(host: str, port: int, seconds: float) -> TCPStore:
    # An unknown host name fails here at once. torch would retry until the timeout.
    address = str(socket.getaddrinfo(host, port)[0][4][0])
    # Without a name server torch prints a warning, which would be taken for the first case's output.
    stderr = os.dup(2)
    _silence(2)
    try:
        return TCPStore(address, port, timeout=timedelta(seconds=seconds))
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _silence(descriptor: int) -> None:
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, descriptor)
    os.close(nowhere)
