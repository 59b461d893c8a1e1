"""Other processes: record locks exclude nobody within one."""

import multiprocessing
from contextlib import contextmanager

FORK = multiprocessing.get_context("fork")


def child(target, *args):
    process = FORK.Process(target=target, args=args)
    process.start()
    return process


@contextmanager
def holding(acquire):
    """Another process keeps what `acquire` returns."""
    acquired, done = FORK.Event(), FORK.Event()

    def hold():
        with acquire():
            acquired.set()
            done.wait()

    process = child(hold)
    try:
        assert acquired.wait(30)
        yield
    finally:
        done.set()
        process.join()
