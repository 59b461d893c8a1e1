"""Writes down, on one rank, what the kernel was given and what it should return. `replay` reads this."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2_harness.devices.device import NAN_BYTE
from mc2_harness.devices.groups import process_group
from mc2_harness.devices.kernels import KernelSource
from mc2_harness.engine.workers import Worker
from mc2_harness.launch.channel import Json
from mc2_harness.tools.shrink.expectations import expectations
from mc2_harness.verdict.rank_case import RankCase
from mc2_harness.verdict.uploads import Upload, as_bytes

Node = dict[str, Any]


def record_calls(worker: Worker, task: Json) -> Json:
    """Makes the verdict's first two calls. Returns the outputs that the recording cannot point to."""
    operator = worker.operator_of(task)
    recording = Recording(worker, Path(task["recording"], f"rank{worker.context.rank}.pt"))
    case = RankCase(operator, replace(worker.rank, kernels=cast(KernelSource, recording)))
    second = case.in_round(1)
    uploads = [case.upload(case.random_inputs(), NAN_BYTE), second.upload(second.probe_inputs())]
    expected = [
        expectations(case.in_round(index), upload, is_probe=bool(index))
        for index, upload in enumerate(uploads)
    ]
    lost = set()
    for call, (upload, bounds) in enumerate(zip(uploads, expected, strict=True), 1):
        recording.upload = upload
        with case.on_device("fused"):
            outputs = case.in_round(upload.routing_round).fused(upload)
        for name, bound in bounds.items():
            if source := recording.source_of(outputs.get(name)):
                recording.checks.append({"name": f"call {call}, {name}", "source": source, **bound})
            else:
                lost.add(name)
    recording.save()
    return sorted(lost)


class Recording:
    """Stands in for the kernels, and notes each call before making it, since it may never return."""

    def __init__(self, worker: Worker, path: Path) -> None:
        self.checks: list[Node] = []
        self.upload: Upload | None = None
        self._worker, self._path = worker, path
        self._steps: list[Node] = []
        self._results: list[tuple[object, Node]] = []

    def find(self, name: str) -> Any:
        kernels = self._worker.rank.kernels
        # The cpu device's own kernels are not there to replay, so what they return counts as data.
        is_replayable = name in kernels.replaced or self._worker.config.device == "npu"
        return _Watched(self, kernels.find(name), {"kernel": name}) if is_replayable else kernels.find(name)

    def promises_graph(self, name: str) -> bool:
        return self._worker.rank.kernels.promises_graph(name)

    def call(self, function: Callable[..., Any], target: Node, /, *args: Any, **keywords: Any) -> Any:
        described = {name: self._describe(value) for name, value in keywords.items()}
        self._steps.append({**target, "args": self._describe(args), "keywords": described})
        self.save()
        # No rank may crash before all have saved.
        self._worker.rank.group.anyone(False)
        return self._noted(function(*args, **keywords), {"step": len(self._steps) - 1, "path": []})

    def save(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"steps": self._steps, "checks": self.checks}, self._path)

    def source_of(self, value: object) -> Node | None:
        """Which call returned this tensor, or the one that it is a view of."""
        if not isinstance(value, Tensor):
            return None
        for result, source in reversed(self._results):
            if result is value:
                return source
        for result, source in reversed(self._results):
            if isinstance(result, Tensor) and result.dtype == value.dtype and _share_memory(result, value):
                start = value.storage_offset() - result.storage_offset()
                return {**source, "view": (tuple(value.shape), value.stride(), start)}
        return None

    def _noted(self, result: Any, source: Node) -> Any:
        if isinstance(result, list | tuple):
            items = [
                self._noted(item, {**source, "path": [*source["path"], i]}) for i, item in enumerate(result)
            ]
            return items if isinstance(result, list) else tuple(items)
        if isinstance(result, Tensor):
            self._results.append((result, source))
        is_data = result is None or isinstance(result, Tensor | int | float | str)
        return result if is_data else _Watched(self, result, source)

    def _describe(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self._describe, value))
        if isinstance(value, Tensor):
            return self.source_of(value) or self._input(value)
        if isinstance(value, torch.dtype):  # by name, since old releases of torch load only some
            return {"dtype": str(value)}
        if isinstance(value, _Watched):
            return value._source
        if isinstance(value, ProcessGroup):
            return {"group": self._group_name(value)}
        try:
            return {"hcom": self._group_name(process_group(value))} if isinstance(value, str) else value
        except LookupError:
            return value

    def _input(self, tensor: Tensor) -> Node:
        """One that the kernel overwrites is a result too."""
        if not (self.upload and self.upload.is_overwritten(tensor)):
            return _snapshot(tensor)
        source = {"overwritten": len(self._results)}
        self._results.append((tensor, source))
        return _snapshot(tensor) | source

    def _group_name(self, group: ProcessGroup) -> str:
        world = self._worker.rank.kernel_group
        known: Mapping[str, Any] = {"world": world, "ep": world.ep, "tp": world.tp}
        return next((name for name, each in known.items() if each.on_device is group), "private")


class _Watched:
    """A kernel, or an object that one returned, such as a buffer. Calls of it and on it are recorded."""

    def __init__(self, recording: Recording, real: Any, source: Node) -> None:
        self._recording, self._real, self._source = recording, real, source

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        if not callable(found):
            return found
        return partial(self._recording.call, found, {"on": self._source, "method": name})

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self._recording.call(self._real, {"on": self._source, "method": None}, *args, **keywords)


def _snapshot(tensor: Tensor) -> Node:
    """With the memory around it, so that strides and stray writes are as they were."""
    whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
    return {
        "memory": as_bytes(whole.cpu()).clone(),
        "dtype": str(tensor.dtype),
        "view": (tuple(tensor.shape), tensor.stride(), tensor.storage_offset()),
        "on_host": tensor.device.type == "cpu",
    }


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr() != 0
