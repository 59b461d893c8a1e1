"""torch's TCPStore, in which ranks meet to open their communicators."""

import contextlib
import ctypes
import os
import signal
import socket
from collections.abc import Iterator
from datetime import timedelta

from torch._C._distributed_c10d import TCPStore

from mc2_harness.launch.processes import LIBC, Child
from mc2_harness.launch.topology import LOOPBACK

_RETRY_FIELD = 1  # of the resolver's `struct __res_state`


def fork_store(listener: socket.socket) -> Child:
    """Serves from a process of its own, because forking beside the server's threads deadlocks."""
    host, port = "::1" if listener.family == socket.AF_INET6 else LOOPBACK, listener.getsockname()[1]

    def serve() -> None:
        for descriptor in (1, 2):
            _silence(descriptor)
        with _without_dns():
            _server = TCPStore(
                host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
        signal.pause()

    return Child(serve, keep=[listener])


def connect_store(host: str, port: int, seconds: float) -> TCPStore:
    address = str(socket.getaddrinfo(host, port)[0][4][0])
    with _without_dns():
        return TCPStore(address, port, timeout=timedelta(seconds=seconds))


@contextlib.contextmanager
def _without_dns() -> Iterator[None]:
    """torch looks up each socket's host name for its logs, and a slow name server then costs 5 s a start.

    A lookup with no attempts fails at once, at which torch warns and looks up no more in this process.
    """
    LIBC["__res_init"]()
    resolver_state = LIBC["__res_state"]
    resolver_state.restype = ctypes.POINTER(ctypes.c_int)
    resolver = resolver_state()
    attempts, resolver[_RETRY_FIELD] = resolver[_RETRY_FIELD], 0
    stderr = os.dup(2)
    _silence(2)
    try:
        yield
    finally:
        resolver[_RETRY_FIELD] = attempts
        os.dup2(stderr, 2)
        os.close(stderr)


def _silence(descriptor: int) -> None:
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, descriptor)
    os.close(nowhere)
