"""This process as CANN sees it: its card, its logs and its errors."""

import ctypes
import json
import os
from datetime import datetime
from pathlib import Path

LIBRARY = ctypes.CDLL("libascendcl.so")
FOLDER = Path(os.environ["STANDIN_FOLDER"])
CHIPS = {"Ascend910B": "910B", "Ascend910_93": "910C", "Ascend950": "910D", "Ascend310P": "310P"}
CHIP = next(chip for prefix, chip in CHIPS.items() if os.environ["STANDIN_SOC"].startswith(prefix))
RELEASE = tuple(map(int, os.environ["STANDIN_CANN"].split(".")[:2]))

INVALID_ARGUMENT, INTERNAL, NO_KERNEL, TIMED_OUT = 161002, 561000, 561003, 507046
MESSAGE_CODES = {161001: "EZ1001", INVALID_ARGUMENT: "EZ1001", TIMED_OUT: "EI0002"}


class CannError(Exception):
    def __init__(self, status, message, code=None):
        super().__init__(message)
        self.status = status
        self.code = code or MESSAGE_CODES.get(status, "EZ9999")


def require(condition, message):
    if not condition:
        raise CannError(INVALID_ARGUMENT, message)


def card():
    index = ctypes.c_int(-1)
    LIBRARY.aclrtGetDevice(ctypes.byref(index))
    return index.value


def log_call(symbol, arguments):
    with (FOLDER / f"calls-{card()}.jsonl").open("a") as log:
        print(json.dumps({"symbol": symbol, "time": datetime.now().timestamp(), **arguments}), file=log)


def report(symbol, error):
    """Leaves the error where CANN does: in the recent message and in the plog."""
    LIBRARY.standin_set_error(f"{error.code}: {error}".encode())
    now, pid = datetime.now(), os.getpid()
    folder = Path(os.environ["ASCEND_PROCESS_LOG_PATH"]) / "debug" / "plog"
    folder.mkdir(parents=True, exist_ok=True)
    plog = next(folder.glob(f"plog-{pid}_*.log"), folder / f"plog-{pid}_{now:%Y%m%d%H%M%S}000.log")
    time = f"{now:%Y-%m-%d-%H:%M:%S}.{now.microsecond // 1000:03}.{now.microsecond % 1000:03}"
    text = f"errno[{error.status}] OpName:[{symbol}] {error}".splitlines()[0]
    with plog.open("a") as log:
        print(f"[ERROR] OP({pid},python):{time} [standin:1]{text}", file=log)
