"""A --kernels file whose kernels misbehave in the way that a case's M chooses."""

import ctypes
import itertools
import os
import resource
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

from mc2_harness import process_group
from tests.shipped_kernels import kernels
from tests.sweeps.books import DEEDS, FIRST_M

_all_reduce, _all_gather = kernels()["npu_mm_all_reduce_base"], kernels()["npu_all_gather_base_mm"]
_calls = itertools.count()
RANK = int(os.environ["RANK"])
LAST = int(os.environ["WORLD_SIZE"]) - 1 == RANK
REFUSAL = "call aclnnMatmulAllReduce failed, error code is 161002, EZ1001: m is unlucky"

_library = torch.library.Library("mc2_tests", "DEF")
_library.define("hang(Tensor x) -> Tensor")
_library.impl("hang", lambda x: time.sleep(600), "CompositeExplicitAutograd")
_library.impl("hang", torch.empty_like, "Meta")


def _trace_slowly():
    time.sleep(4)


# What torch.compiler.assume_constant_result does, without the import of dynamo.
_trace_slowly._dynamo_marked_constant = True


def _alone(deed, hcom):
    match deed:
        case "hang":
            time.sleep(600)
        case "wait_for_gate":
            Path("waiting").touch()
            while not Path("gate").exists():
                time.sleep(0.02)
        case "segfault":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "out_of_memory":
            torch.empty(1 << 60, dtype=torch.uint8)
        case "raise_alone":
            raise ValueError("only this rank is unhappy")
        case "refuse_alone" | "refuse_beside_hang" | "refuse_beside_accept":
            raise RuntimeError(REFUSAL)
        case "extra_collective":
            dist.barrier(process_group(hcom), async_op=True)


def npu_mm_all_reduce_base(x1, x2, hcom, **keywords):
    deed = DEEDS[x1.shape[0] - FIRST_M] if x1.shape[0] >= FIRST_M else None
    if LAST and deed != "extra_collective":
        _alone(deed, hcom)
    match deed:
        case "refuse":
            raise RuntimeError(REFUSAL)
        case "refuse_beside_hang":
            time.sleep(600)
        case "refuse_beside_accept":
            return x1
        case "python_error":
            raise KeyError("a typo in the kernels file")
        case "small_buffer":
            raise RuntimeError(f"{REFUSAL}. HCCL_BUFFSIZE is too small")
        case "core_exception":
            raise RuntimeError("ACL stream synchronize failed, error code is 507015")
        case "graph_break":
            torch._dynamo.graph_break()
        case "slow_compilation":
            _trace_slowly()
        case "hang_in_graph":
            x1 = torch.ops.mc2_tests.hang(x1)
        case "needs_deterministic_mode":
            assert torch.are_deterministic_algorithms_enabled()
    y = _all_reduce(x1, x2, hcom, **keywords)
    if deed == "steadily_wrong":
        y[1, 2] += 8
    if deed == "random":
        y += torch.rand_like(y)
    # After the verdict's three calls, this is the second repeat.
    if deed == "last_bit" and LAST and next(_calls) == 4:
        y.view(torch.int16)[1, 2] ^= 1
    if deed == "extra_collective" and LAST:
        _alone(deed, hcom)
    return y


def npu_all_gather_base_mm(x1, x2, hcom, world_size, **keywords):
    y, gathered = _all_gather(x1, x2, hcom, world_size, **keywords)
    # Within the noise, and the probe's whole numbers stay exact.
    if x1.shape[0] == FIRST_M + DEEDS.index("last_bit") and LAST and y[1, 2] != y[1, 2].round():
        y.view(torch.int16)[1, 2] ^= 1
    return y, gathered
