"""HCCL over files: a message is a file that its receiver waits for."""

import ctypes
import functools
import os
import time
import uuid
from collections import Counter

import ml_dtypes
import numpy as np

from standin_cann.memory import array_at
from standin_cann.process import FOLDER, TIMED_OUT, CannError, log_call, require
from standin_cann.troubles import start_service

_NAMES = "int8 int16 int32 float16 float32 int64 uint64 uint8 uint16 uint32 float64"
DTYPES = dict(enumerate([*_NAMES.split(), ml_dtypes.bfloat16])) | dict.fromkeys(range(14, 18), "uint8")
REDUCTIONS = (np.add, np.multiply, np.maximum, np.minimum)
_communicators = []


class Communicator:
    def __init__(self, name, rank, size):
        self.name, self.rank, self.size = name, rank, size
        self._sent, self._received = Counter(), Counter()

    @property
    def messages(self):
        return self._sent.total()

    def send(self, values, peer):
        self._sent[peer] += 1
        message = FOLDER / self.name / f"{self.rank}-{peer}-{self._sent[peer]}"
        message.with_suffix(".part").write_bytes(values.tobytes())
        message.with_suffix(".part").rename(message)

    def receive(self, dtype, peer):
        self._received[peer] += 1
        message = FOLDER / self.name / f"{peer}-{self.rank}-{self._received[peer]}"
        start, limit = time.monotonic(), float(os.environ.get("HCCL_EXEC_TIMEOUT", 1836)) or np.inf
        while not message.exists():
            waited = time.monotonic() - start
            if waited > limit:
                raise CannError(TIMED_OUT, f"The wait for rank {peer} timed out.")
            time.sleep(min(0.0005 + waited / 10, 0.05))
        values = np.frombuffer(message.read_bytes(), np.uint8).view(dtype)
        message.unlink()
        return values

    def exchange(self, blocks):
        """Sends block p to rank p, and returns the flat block that each rank sent here."""
        for peer, block in zip(range(self.size), blocks, strict=True):
            self.send(block, peer)
        return [self.receive(blocks[0].dtype, peer) for peer in range(self.size)]

    def all_to_all(self, blocks):
        return [block.reshape(blocks[0].shape) for block in self.exchange(blocks)]

    def all_gather(self, values):
        return self.all_to_all([values] * self.size)

    def all_reduce(self, values, reduction=np.add):
        return functools.reduce(reduction, self.all_gather(values))

    def reduce_scatter(self, values, reduction=np.add):
        return functools.reduce(reduction, self.all_to_all(np.split(values, self.size)))


def communicator(name):
    found = [comm for comm in _communicators if comm.name == name]
    require(found, f"There is no communicator named {name!r}.")
    return found[0]


def _int(word):
    return word & 0xFFFFFFFF


def _comm(handle):
    return _communicators[handle - 1]


def _buffer(address, count, code):
    return array_at(address, count, DTYPES[_int(code)])


def _write_text(address, text):
    ctypes.memmove(address, text.encode() + b"\0", len(text) + 1)


def get_root_info(root_info, *_):
    start_service()
    name = f"group_{uuid.uuid4().hex[:12]}"
    (FOLDER / name).mkdir()
    _write_text(root_info, name)


def init(size, root_info, rank, handle, *_):
    comm = Communicator(ctypes.string_at(root_info).decode(), _int(rank), _int(size))
    _communicators.append(comm)
    array_at(handle, 1, np.uint64)[0] = len(_communicators)
    settings = {name: value for name, value in os.environ.items() if name.startswith("HCCL_")}
    log_call("HcclCommInit", {"group": comm.name, "rank": comm.rank, "size": comm.size, **settings})


def all_reduce(source, target, count, code, reduction, handle, *_):
    total = _comm(handle).all_reduce(_buffer(source, count, code), REDUCTIONS[_int(reduction)])
    _buffer(target, count, code)[:] = total


def reduce_scatter(source, target, count, code, reduction, handle, *_):
    values = _buffer(source, count * _comm(handle).size, code)
    _buffer(target, count, code)[:] = _comm(handle).reduce_scatter(values, REDUCTIONS[_int(reduction)])


def all_gather(source, target, count, code, handle, *_):
    blocks = _comm(handle).all_gather(_buffer(source, count, code))
    _buffer(target, count * len(blocks), code)[:] = np.concatenate(blocks)


def broadcast(buffer, count, code, root, handle, *_):
    _buffer(buffer, count, code)[:] = _comm(handle).all_gather(_buffer(buffer, count, code))[_int(root)]


def all_to_all(source, count, code, target, _count, _code, handle, *_):
    comm = _comm(handle)
    blocks = comm.all_to_all(np.split(_buffer(source, count * comm.size, code), comm.size))
    _buffer(target, count * comm.size, code)[:] = np.concatenate(blocks)


def all_to_all_v(*words):
    comm = _comm(words[8])

    def blocks(address, counts, starts, code):
        counts, starts = (array_at(words, comm.size, np.int64).tolist() for words in (counts, starts))
        return [_buffer(address, start + n, code)[start:] for start, n in zip(starts, counts, strict=True)]

    for target, block in zip(blocks(*words[4:8]), comm.exchange(blocks(*words[:4])), strict=True):
        require(target.size == block.size, "The send and receive counts disagree.")
        target[:] = block


def send(buffer, count, code, peer, handle, *_):
    _comm(handle).send(_buffer(buffer, count, code), _int(peer))


def receive(buffer, count, code, peer, handle, *_):
    _buffer(buffer, count, code)[:] = _comm(handle).receive(DTYPES[_int(code)], _int(peer))


def batch_send_receive(items, count, handle, *_):
    records = array_at(items, 4 * _int(count), np.uint64).reshape(-1, 4).tolist()
    for is_receive, buffer, size, code_and_peer in sorted(records, key=lambda record: _int(record[0])):
        (receive if _int(is_receive) else send)(buffer, size, code_and_peer, code_and_peer >> 32, handle)


SET_UP = {
    "HcclGetRootInfo": get_root_info,
    "HcclCommInitRootInfo": init,
    "HcclCommInitRootInfoConfig": lambda size, root, rank, _config, handle, *_: init(
        size, root, rank, handle
    ),
    "HcclGetCommName": lambda handle, name, *_: _write_text(name, _comm(handle).name),
}
COLLECTIVES = {
    "HcclBarrier": lambda handle, *_: _comm(handle).all_gather(np.zeros(1)),
    "HcclAllReduce": all_reduce,
    "HcclReduceScatter": reduce_scatter,
    "HcclAllGather": all_gather,
    "HcclBroadcast": broadcast,
    "HcclAlltoAll": all_to_all,
    "HcclAlltoAllV": all_to_all_v,
    "HcclSend": send,
    "HcclRecv": receive,
    "HcclBatchSendRecv": batch_send_receive,
}
