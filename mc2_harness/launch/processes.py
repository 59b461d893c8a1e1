"""Child processes that die with their parent, and signal handlers that raise."""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import NoReturn

_LIBC = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_REPEAT_SECONDS = 2
_private_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_interrupted_at = -float("inf")


def private(connection: socket.socket) -> socket.socket:
    """Forked children close this socket. With their copies open, the peer would not see it close."""
    _private_sockets.add(connection)
    return connection


def socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair()
    return private(ours), private(theirs)


def die_with(parent_pid: int) -> None:
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os.kill(os.getpid(), signal.SIGKILL)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    _LIBC.fflush(None)


class Child:
    """A forked process that leads a process group. The whole group dies when the parent does."""

    def __init__(self, body: Callable[[], None], keep: Collection[socket.socket]) -> None:
        self.exit_code: int | None = None
        self._parent_socket, child_end = socket_pair()
        parent_pid = os.getpid()
        flush_output()
        self.pid = os.fork()
        if self.pid == 0:
            _run_child(body, parent_pid, child_end, keep)
        for connection in (child_end, *keep):
            connection.close()

    def has_ended(self) -> bool:
        if self.exit_code is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self.exit_code = os.waitstatus_to_exitcode(status)
                self._signal_group()
        return self.exit_code is not None

    def kill(self) -> None:
        if self.exit_code is None:
            os.kill(self.pid, signal.SIGKILL)
            self._signal_group()

    def kill_and_wait(self) -> None:
        """Only for a process that holds no device: a driver can keep a killed one from ending."""
        if self.exit_code is None:
            self.kill()
            self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def _signal_group(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._parent_socket.close()


def _run_child(
    body: Callable[[], None], parent_pid: int, parent_socket: socket.socket, keep: Collection[socket.socket]
) -> NoReturn:
    status = 1
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        for connection in set(_private_sockets) - {parent_socket, *keep}:
            connection.close()
        # The death signal reaches this process only. The kernel kills its children too, by way of the
        # signal that it sends to a socket's owner when the other end closes.
        fcntl.fcntl(parent_socket, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent_socket, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent_socket, fcntl.F_SETFL, os.O_ASYNC)
        die_with(parent_pid)
        body()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        os._exit(status)


def interrupt(*_: object) -> None:
    """Raises KeyboardInterrupt, once for all the ways in which one Ctrl-C reaches a process."""
    global _interrupted_at
    if time.monotonic() - _interrupted_at > _REPEAT_SECONDS:
        _interrupted_at = time.monotonic()
        raise KeyboardInterrupt


@contextlib.contextmanager
def handling(number: signal.Signals, handler: Callable[..., None]) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)
