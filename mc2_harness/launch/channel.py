"""Messages between processes: JSON objects, one a line, over a socket."""

import contextlib
import json
import select
import socket
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, TypeVar

Json = Any
Message = dict[str, Json]


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.is_open = True
        self.unread = bytearray()

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, kind: str, **fields: Json) -> None:
        self.send_encoded(encode(kind, **fields))

    def send_encoded(self, line: bytes) -> None:
        """A lost peer is no error here: whoever reads this channel finds it closed."""
        try:
            self.socket.sendall(line)
        except OSError:
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RD)

    def receive(self) -> list[Message]:
        """Reads once and returns the messages that are complete. Anything but a message ends the channel."""
        try:
            chunk = self.socket.recv(1 << 16)
            self.is_open = bool(chunk)
            self.unread += chunk
            if b"\n" not in chunk:
                return []
            *lines, self.unread = self.unread.split(b"\n")
            messages = [json.loads(line) for line in lines]
            if all(isinstance(message, dict) and "kind" in message for message in messages):
                return messages
        except (OSError, ValueError, RecursionError):
            pass
        self.is_open = False
        return []

    def __iter__(self) -> Iterator[Message]:
        while self.is_open:
            yield from self.receive()

    def close(self) -> None:
        self.is_open = False
        self.socket.close()


def encode(kind: str, **fields: Json) -> bytes:
    return json.dumps({"kind": kind, **fields}).encode() + b"\n"


class _File(Protocol):
    def fileno(self) -> int: ...


Source = TypeVar("Source", bound=_File)


def readable(sources: Iterable[Source], seconds: float | None) -> list[Source]:
    """Sleeps until some of the sources can be read, for at most `seconds`."""
    by_descriptor = {source.fileno(): source for source in sources}
    poll = select.poll()
    for descriptor in by_descriptor:
        poll.register(descriptor, select.POLLIN)
    events = poll.poll(None if seconds is None else max(seconds, 0) * 1000)
    return [by_descriptor[descriptor] for descriptor, _ in events]
