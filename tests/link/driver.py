"""Runs `link` several times on one import of torch, each time with a fault that its workers inherit."""

import contextlib
import io
import itertools
import json
import os
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist

from mc2_harness.cli.main import main
from mc2_harness.tools.link import collectives
from tests.link import engine


def flipped(tensor, offset):
    copy = tensor.clone()
    copy.view(torch.uint8)[offset] ^= 1
    return copy


def on_send(rank, size, number, effect):
    """Changes one block: the rank's `number`th of this size, from 0."""
    send, numbers = dist.isend, itertools.count()

    def faulty(tensor, *arguments):
        is_chosen = dist.get_rank() == rank and len(tensor) == size and next(numbers) == number
        return send(effect(tensor) if is_chosen else tensor, *arguments)

    return mock.patch.object(dist, "isend", faulty)


def flip_sent(rank, size, number, offset):
    return on_send(rank, size, number, lambda tensor: flipped(tensor, offset))


def hang(rank, size, number):
    return on_send(rank, size, number, lambda _: time.sleep(600))


def flip_given(name, rank, number, offset):
    """Changes what one rank gives to one call of a collective."""
    call, numbers = collectives._CALLS[name], itertools.count()

    def faulty(output, given, group):
        if dist.get_rank() == rank and next(numbers) == number:
            given = flipped(given, offset)
            if name == "all_reduce":
                output.copy_(given)
        call(output, given, group=group)

    return mock.patch.dict(collectives._CALLS, {name: faulty})


def stand_in_engine():
    return mock.patch.dict(sys.modules, memfabric_hybrid=engine)


def batch_loses_last_block(status):
    write = engine.TransferEngine.batch_transfer_sync_write

    def faulty(self, session, *lists):
        return write(self, session, *(each[:-1] for each in lists)) or status

    return mock.patch.object(engine.TransferEngine, "batch_transfer_sync_write", faulty)


def importing_from(folder):
    return mock.patch.object(sys, "path", [folder, *sys.path])


def run(name, flags, faults):
    with contextlib.ExitStack() as stack:
        for fault, *arguments in faults:
            stack.enter_context(globals()[fault](*arguments))
        text = io.StringIO()
        with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
            status = main(["link", "--out", name, *flags.split()])
    print(json.dumps([name, status, text.getvalue()]), flush=True)


if __name__ == "__main__":
    import mc2_harness.tools.link.plot  # noqa: F401 (once, for all the runs)

    for name, (flags, *faults) in json.loads(sys.argv[1]).items():
        if not (child := os.fork()):
            run(name, flags, faults)
            os._exit(0)
        os.waitpid(child, 0)
