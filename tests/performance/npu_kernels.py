"""A --kernels file for the stand-in libraries, which writes the files that CANN's profiler would.

The real torch_npu.profiler runs. When it stops, each call that reached the libraries becomes a row.
Times depend on the case's number of rows, and on the variable PROFILE.
"""

import json
import os
import random
import sys
import time
from pathlib import Path

import torch_npu
from standin_cann.aclnn import define
from standin_cann.process import FOLDER

sys.path.insert(0, str(Path(__file__).parents[2]))
from mc2_harness.scenes.performance import npu_timer
from tests.performance.profiles import KERNEL_DETAILS, write_tasks

STEADY, NOISY, SLOW_RANK, CRASHES_LATER, UNSEEN, HUNGRY, LATE_HOST = 8, 16, 24, 32, 48, 56, 40
PROFILE = os.environ.get("PROFILE", "")
RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LOG = FOLDER / f"calls-{RANK}.jsonl"

define("Asinh Acosh", "x y:out", lambda a: a.x)
# Computing the filler would take minutes.
npu_timer.FILLER_ELEMENTS, npu_timer.FILLERS_PER_CALL = 16, 1
noise = random.Random(0)
allocations = []
capturing = False


def npu_mm_all_reduce_base(x1, x2, hcom):
    if len(x1) == CRASHES_LATER and capturing and RANK == 1:
        os.abort()
    allocations.append(time.time())
    _scratch = x1.new_empty(32 * 2**20 if len(x1) == HUNGRY else 0)
    return torch_npu.npu_mm_all_reduce_base(x1, x2, hcom)


def fused_us(rows, is_first_capture):
    slowed = PROFILE == "slower" and (rows == STEADY or (rows == SLOW_RANK and is_first_capture))
    return (50 + RANK) * (1.3 if slowed else 1) * (noise.lognormvariate(0, 0.12) if rows == NOISY else 1)


def tasks_of(calls, is_first_capture):
    now = 0
    for call in calls:
        symbol = call["symbol"]
        kind, core, duration = symbol.removeprefix("aclnn"), "AI_VECTOR_CORE", 2
        rows = next((value["shape"][0] for value in call.values() if isinstance(value, dict)), None)
        if "MatmulAllReduce" in symbol:
            if rows == UNSEEN:
                continue
            core, duration = "MIX_AIC", round(fused_us(rows, is_first_capture), 3)
            # The other ranks wait for the late one inside their kernels.
            if rows == LATE_HOST:
                now, duration = (now + 500, duration) if RANK == 1 else (now, duration + 500)
            yield f"{kind}Mc2AicpuKernel", f"{kind}Mc2AicpuKernel", "AI_CPU", now + 0.5, duration + 1
        elif symbol in ("aclnnMatmul", "aclnnMm"):
            core, duration = "AI_CORE", 45 if (rows, RANK) == (SLOW_RANK, 1) else 30
        elif symbol.startswith("Hccl"):
            core, duration = "COMMUNICATION", 40
        yield f"{symbol}_{kind}", kind, core, now, duration
        now += duration + 3


def writing_handler(folder, worker_name):
    global capturing
    capturing = True
    allocations.clear()
    skipped = LOG.stat().st_size
    analyse = real_handler(folder, worker_name, analyse_flag=False)

    def write(profiler):
        global capturing
        capturing = False
        analyse(profiler)
        if PROFILE == "broken" and WORLD_SIZE == 2:
            return
        calls = [] if PROFILE == "broken" else map(json.loads, LOG.read_bytes()[skipped:].splitlines())
        seen = FOLDER / f"{PROFILE}-captured-{RANK}"
        tasks = list(tasks_of(calls, not seen.exists()))
        seen.touch()
        [capture] = Path(folder).glob("*_ascend_pt")
        write_tasks(capture / "PROF_1" / "mindstudio_profiler_output" / "op_summary_1.csv", tasks)
        output = capture / "ASCEND_PROFILER_OUTPUT"
        write_tasks(output / "kernel_details.csv", tasks, KERNEL_DETAILS, "\r\n")
        memory = "".join(f"PTA,{moment * 1e6:.3f}\t,1.5\r\n" for moment in allocations)
        (output / "memory_record.csv").write_text(f"Component,Timestamp(us),Total Allocated(MB)\r\n{memory}")

    return write


real_handler = torch_npu.profiler.tensorboard_trace_handler
torch_npu.profiler.tensorboard_trace_handler = writing_handler
