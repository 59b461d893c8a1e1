"""A --kernels file for the stand-in, whose device logs a line about each refusal some time after it."""

import os
import signal
from datetime import datetime
from pathlib import Path

import torch_npu

_unwritten = []


def npu_mm_all_reduce_base(x1, x2, hcom):
    if x1.shape[0] == 99:
        os.kill(int(Path("leader").read_text()), signal.SIGTERM)
        signal.pause()
    folder = Path(os.environ["ASCEND_PROCESS_LOG_PATH"], "debug", f"device-{os.environ['RANK']}")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"device-{os.getpid()}_1.log").open("a") as log:
        log.writelines(_unwritten)
    _unwritten.clear()
    try:
        return torch_npu.npu_mm_all_reduce_base(x1, x2, hcom)
    except RuntimeError:
        now = f"{datetime.now():%Y-%m-%d-%H:%M:%S.%f}"
        _unwritten.append(f"[ERROR] AICPU(7,aicpu):{now[:-3]}.{now[-3:]} [task.cc:1]m={x1.shape[0]}\n")
        raise
