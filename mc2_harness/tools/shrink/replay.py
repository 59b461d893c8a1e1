"""Replays a kernel's calls on ranks of its own, and checks each output against the truth.

    python reproduce.py [KERNELS.py]

The exit status is 1 while the fault is there, 0 once it is gone, and 2 if the ranks cannot start.
It needs torch, the kernel, and the files rank*.pt beside it, which hold each rank's arguments, and the truth
with a tolerance for each element.
"""

import functools
import importlib
import os
import runpy
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# Otherwise a torch_npu without CANN breaks the import of torch.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

CASE: dict[str, Any] = {}
START_SECONDS = 120


class ReplayRank:
    def __init__(self, rank: int, store: str, kernels_file: str | None) -> None:
        self.rank, self.device = rank, torch.device("cpu")
        self.groups: dict[str, Any] = {}
        self.by_hcom: dict[str, Any] = {}
        self.results: list[Any] = []
        self.inputs: list[tuple[str, torch.Tensor, torch.Tensor]] = []
        self.overwritten: dict[int, torch.Tensor] = {}
        size = CASE["ranks"]
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        torch.set_num_threads(max((os.cpu_count() or 1) // size, 1))
        if CASE["device"] == "npu":
            importlib.import_module("torch_npu").npu.set_device(rank)
            self.device = torch.device("npu", rank)
        backend = "hccl" if CASE["device"] == "npu" else "gloo"
        dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
        self.replacements = self.load(kernels_file) if kernels_file else {}

    def load(self, path: str) -> dict[str, Any]:
        # A kernels file may ask the harness for the group behind an hcom. This answers in its place.
        stand_in = sys.modules["mc2_harness"] = types.ModuleType("mc2_harness")
        vars(stand_in)["process_group"] = self.by_hcom.__getitem__
        sys.path.insert(0, str(Path(path).resolve().parent))
        return runpy.run_path(path, run_name="kernels")

    def kernel(self, name: str) -> Any:
        if name in self.replacements:
            return self.replacements[name]
        if CASE["device"] != "npu":
            raise LookupError(f"the kernels file has no {name}")
        if name == "npu_format_cast":
            importlib.import_module("torch_npu").npu.config.allow_internal_format = True
        return getattr(importlib.import_module(CASE["modules"].get(name, "torch_npu")), name)

    def group(self, name: str) -> Any:
        if name not in self.groups:
            # The lists divide the first subgroup, and any others are divided alike.
            firsts, lists = range(0, CASE["ranks"], len(CASE["world"][0])), CASE.get(name, CASE["world"])
            groups = [[first + rank for rank in ranks] for first in firsts for ranks in lists]
            is_all = name == "world" and len(groups) == 1
            self.groups[name] = dist.group.WORLD if is_all else dist.new_subgroups_by_enumeration(groups)[0]
        return self.groups[name]

    def hcom(self, name: str) -> str:
        group = self.group(name)
        if CASE["device"] == "npu":
            name = group._get_backend(torch.device("npu")).get_hccl_comm_name(self.rank)
        self.by_hcom[name] = group
        return name

    def value(self, node: Any) -> Any:
        """An argument as it was noted down, a kernel, or something that an earlier step returned."""
        if isinstance(node, list | tuple):
            return type(node)(map(self.value, node))
        if not isinstance(node, dict):
            return node
        if "kernel" in node:
            return self.kernel(node["kernel"])
        if "group" in node or "hcom" in node:
            return self.group(node["group"]) if "group" in node else self.hcom(node["hcom"])
        if "memory" in node:
            memory = node["memory"].to("cpu" if node["on_host"] else self.device, copy=True)
            tensor = memory.view(dtype_of(node)).as_strided(*node["view"])
            if "overwritten" in node:
                self.overwritten[node["overwritten"]] = tensor
            else:
                self.inputs.append((f"{node['dtype']} {list(node['view'][0])}", memory, node["memory"]))
            return tensor
        if "overwritten" in node:
            return self.overwritten[node["overwritten"]]
        if "dtype" in node:
            return dtype_of(node)
        result = functools.reduce(lambda whole, index: whole[index], node["path"], self.results[node["step"]])
        if "view" not in node:
            return result
        shape, strides, start = node["view"]
        return result.as_strided(shape, strides, result.storage_offset() + start)

    def play(self, step: dict[str, Any]) -> None:
        target = self.value(step["on"])
        function = getattr(target, step["method"]) if step["method"] else target
        keywords = {name: self.value(node) for name, node in step["keywords"].items()}
        self.results.append(function(*self.value(step["args"]), **keywords))

    def faults(self, checks: list[dict[str, Any]]) -> Iterator[str]:
        for check in checks:
            if fault := wrong(self.value(check["source"]).detach().cpu(), check):
                yield f"{check['name']}: {fault}"
        for name, memory, before in self.inputs:
            if not torch.equal(memory.cpu(), before):
                yield f"the kernel changed its input {name}, or the memory next to it"


def dtype_of(node: dict[str, Any]) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, node["dtype"].removeprefix("torch."))
    return dtype


def wrong(actual: torch.Tensor, check: dict[str, Any]) -> str | None:
    dtype = dtype_of(check)
    expected = check["copy"].view(dtype) if "copy" in check else check["truth"]
    if "rows" in check:  # the others are not defined
        if actual.shape[:1] != (check["capacity"],):
            return f"got {list(actual.shape)}, expected {check['capacity']} rows"
        actual = actual[check["rows"]]
    if (actual.shape, actual.dtype) != (expected.shape, dtype):
        return f"got {actual.dtype} {list(actual.shape)}, expected {dtype} {list(expected.shape)}"
    if "copy" in check:
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
        bad = actual.view(bits) != expected.view(bits)
    else:
        is_near = (actual.double() - expected).abs() <= check["tolerance"]
        is_excused = actual.isnan() & check["nan"] | actual.isposinf() & check["inf"]
        bad = ~(is_near | is_excused | actual.isneginf() & check["-inf"])
    if not bad.any():
        return None
    first = tuple(bad.nonzero()[0].tolist())
    within = f" within {check['tolerance'][first]:.3g}" if "tolerance" in check else ""
    return (
        f"{int(bad.sum())} of {bad.numel()} elements are wrong; "
        f"{list(first)} is {actual[first].item():.6g}, expected {expected[first].item():.6g}{within}"
    )


def run_rank(number: int, store: str, kernels_file: str | None, started: Callable[[], None]) -> None:
    recording = torch.load(Path(__file__).with_name(f"rank{number}.pt"), weights_only=True)
    rank = ReplayRank(number, store, kernels_file)
    everyone = dist.new_group(backend="gloo")
    started()
    for step in recording["steps"]:
        rank.play(step)
    faults = list(rank.faults(recording["checks"]))
    print("".join(f"rank {number}: {fault}\n" for fault in faults), end="", flush=True)
    dist.barrier(everyone)
    dist.destroy_process_group()
    sys.exit(1 if faults else 0)


def main() -> int:
    kernels_file = sys.argv[1] if sys.argv[1:] else CASE["kernels"]
    started = torch.multiprocessing.get_context("fork").Event()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (f"{folder}/store", kernels_file, started.set)
        ranks = start_processes(run_rank, arguments, CASE["ranks"], join=False, start_method="fork")
        deadline = time.monotonic() + START_SECONDS + CASE["timeout"]
        try:
            while not ranks.join(timeout=0.1):
                if started.is_set():
                    deadline = min(deadline, time.monotonic() + CASE["timeout"])
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the ranks did not finish in {CASE['timeout']:g} s")
        except Exception as failure:
            print(f"{'FAIL' if started.is_set() else 'The kernel was not reached'}: {failure}")
            return 1 if started.is_set() else 2
        finally:
            for process in ranks.processes:
                process.kill()
    print("PASS")
    return 0


if __name__ == "__main__":
    sys.exit(main())
