"""Stands in for the memfabric_hybrid module: its writes reach the receiver's memory over a socket."""

import ctypes
import enum
import socket
import struct
import threading
import time

GENERIC_ERROR, BAD_PARAMETER = -1, -2000
REGISTRATION_DELAY = 0.05
_HEADER = struct.Struct("QQ")


class TransDataOpType(enum.Enum):
    SDMA = 1
    DEVICE_RDMA = 8


def set_log_level(level):
    return 0 if 0 <= level <= 3 else GENERIC_ERROR


def create_config_store(store_url):
    _stores.append(socket.create_server(_address(store_url.removeprefix("tcp://"))))
    return 0


_stores = []


def _address(session):
    host, port = session.split(":")
    return host, int(port)


def _memory(address, length):
    return (ctypes.c_ubyte * length).from_address(address)


class TransferEngine:
    def initialize(
        self, store_url, session_id, role, device_id, data_op_type, store_server_role="Decode", nic=""
    ):
        socket.create_connection(_address(store_url.removeprefix("tcp://"))).close()
        self._role, self._registered, self._known_from = role, range(0), 0
        self._local = threading.local()
        if role == "Decode":
            listener = socket.create_server(_address(session_id))
            threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        return 0 if role in ("Prefill", "Decode") else GENERIC_ERROR

    def register_memory(self, buffer_addr, capacity):
        self._registered = range(buffer_addr, buffer_addr + capacity)
        self._known_from = time.monotonic() + REGISTRATION_DELAY
        return 0

    def transfer_sync_write(self, dest_session, buffer, peer_buffer, length, flags=0):
        if self._role != "Prefill" or time.monotonic() < self._known_from:
            return GENERIC_ERROR
        if not self._holds(buffer, length):
            return BAD_PARAMETER
        if not hasattr(self._local, "connection"):
            self._local.connection = socket.create_connection(_address(dest_session))
        self._local.connection.sendall(_HEADER.pack(peer_buffer, length) + bytes(_memory(buffer, length)))
        return 0 if self._local.connection.recv(1) else BAD_PARAMETER

    def batch_transfer_sync_write(self, dest_session, buffers, peer_buffers, lengths, flags=0):
        blocks = zip(buffers, peer_buffers, lengths, strict=True)
        return min(self.transfer_sync_write(dest_session, *block) for block in blocks)

    def destroy(self):
        self._registered = range(0)

    def unInitialize(self):
        self._role = None

    def _holds(self, address, length):
        return address in self._registered and address + length - 1 in self._registered

    def _accept(self, listener):
        while True:
            threading.Thread(target=self._serve, args=[listener.accept()[0]], daemon=True).start()

    def _serve(self, connection):
        with connection, connection.makefile("rb") as stream:
            while header := stream.read(_HEADER.size):
                address, length = _HEADER.unpack(header)
                if not self._holds(address, length):
                    return
                stream.readinto(_memory(address, length))
                connection.sendall(b"k")
