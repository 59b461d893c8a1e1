"""Keeps the standard streams from ending a command with a traceback, or saying a thing once per rank."""

import io
import os
import sys
import time

# For the first process of a torchrun to reach the same error, even from a cold start.
_TURN_SECONDS = 60


def open_closed_streams() -> None:
    """Otherwise the first file that is opened gets a stream's number, and all that is printed."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            setattr(sys, name, os.fdopen(number, "w" if number else "r"))


def tolerate_any_text() -> None:
    """A terminal that is not UTF-8 gets escapes in place of what it cannot show."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def drop_output() -> None:
    """For when the reader has gone, as after `| head`."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def speaks_for_server() -> bool:
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("LOCAL_RANK") == "0"


def fail(message: str) -> None:
    if not speaks_for_server():
        # torchrun ends this process when the first one has said the same and exited.
        time.sleep(_TURN_SECONDS)
    print(f"error: {message}", file=sys.stderr)


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)
