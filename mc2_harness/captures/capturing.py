"""`mc2_harness.capture`: saves the arguments of the MC2 calls that a model makes."""

import inspect
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mc2_harness.captures.arguments import GROUP_ARGUMENTS, by_name, is_transposed
from mc2_harness.captures.folder import (
    CALLS,
    TENSOR_KEY,
    Header,
    SavedCall,
    SavedTensor,
    digest_of,
    rank_folder,
    tensor_file,
)
from mc2_harness.devices.entries import ENTRIES
from mc2_harness.op_interface.extras import entries_of
from mc2_harness.op_interface.loading import is_shipped, load_operators
from mc2_harness.op_interface.seen_calls import plain_dtype


@contextmanager
def capture(directory: str | os.PathLike[str], budget_mb: float = 1024) -> Iterator[None]:
    """Put it around a model's step on every rank. It never communicates, and changes no result.

    Each rank saves at most `budget_mb` of tensors. Raises FileExistsError if this rank has a capture there.
    """
    if not budget_mb > 0:
        raise ValueError(f"budget_mb is {budget_mb}, expected a positive number")
    kernels = entries_of(filter(is_shipped, load_operators().values())) & ENTRIES.keys()
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    folder = rank_folder(Path(directory).absolute(), rank)
    if folder.exists():
        raise FileExistsError(f"{folder} holds an earlier capture: remove it, or give another folder")
    folder.mkdir(parents=True)
    recorder = _Recorder(folder, budget_mb)
    recorder.append(Header(rank=rank, world_size=size).model_dump_json())
    with ExitStack() as restoring:
        _wrap_functions(recorder, kernels, restoring)
        with _OperatorWatcher(recorder, kernels):
            yield
    if not recorder.calls:
        warnings.warn("capture saw no MC2 call. It cannot see inside a compiled graph", stacklevel=3)
    elif recorder.lost:
        count = f"{len(recorder.lost)} of {recorder.calls}"
        warnings.warn(f"capture did not save {count} calls: {recorder.lost[0]}", stacklevel=3)


class _Recorder:
    def __init__(self, folder: Path, budget_mb: float) -> None:
        self.calls = 0
        self.lost: list[str] = []
        self._folder, self._budget_mb = folder, budget_mb
        self._sizes: dict[str, int] = {}
        self._is_in_call = False

    def call(
        self, kernel: str, function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        """A call is saved before it is made, since it may never return. What it calls is a part of it."""
        if self._is_in_call:
            return function(*args, **keywords)
        self._is_in_call = True
        try:
            self._save(kernel, *by_name(kernel, args, keywords))
            return function(*args, **keywords)
        finally:
            self._is_in_call = False

    def append(self, line: str) -> None:
        with (self._folder / CALLS).open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def _save(self, kernel: str, tensors: Mapping[str, Tensor], settings: dict[str, Any]) -> None:
        call = SavedCall(
            kernel=kernel,
            group=next((str(settings[name]) for name in GROUP_ARGUMENTS if name in settings), ""),
            settings=settings,
            tensors={name: _described(each) for name, each in tensors.items()},
        )
        self.calls += 1
        try:
            call.not_saved = self._save_tensors(call, tensors)
        except (OSError, RuntimeError, SafetensorError) as error:  # The other ranks are waiting for this one.
            call.not_saved = " ".join(str(error).split())
        self.lost += [call.not_saved] if call.not_saved else []
        self.append(call.model_dump_json())

    def _save_tensors(self, call: SavedCall, tensors: Mapping[str, Tensor]) -> str:
        """Equal tensors share a file, so a weight counts once. Returns why nothing is saved, if so."""
        room, new = self._budget_mb * 2**20 - sum(self._sizes.values()), dict[str, Tensor]()
        too_large = f"the budget of {self._budget_mb:g} MB is too small"
        digests = {}
        for name, tensor in tensors.items():
            if tensor.nbytes > self._budget_mb * 2**20:
                return too_large
            on_host = _on_host(tensor)
            digests[name] = digest = digest_of(on_host)
            new |= {} if digest in self._sizes else {digest: on_host}
            if sum(each.nbytes for each in new.values()) > room:
                return too_large
        for digest, tensor in new.items():
            self._sizes[digest] = tensor.nbytes
            save_file({TENSOR_KEY: tensor}, tensor_file(self._folder, digest))
        for name, digest in digests.items():
            call.tensors[name].digest = digest
        return ""


def _described(tensor: Tensor) -> SavedTensor:
    transposed = is_transposed(tensor)
    strides = () if transposed or tensor.is_contiguous() else tensor.stride()
    return SavedTensor(
        shape=tensor.shape, dtype=plain_dtype(str(tensor.dtype)), transposed=transposed, strides=strides
    )


def _on_host(tensor: Tensor) -> Tensor:
    """Small floats are saved as bytes, since releases of torch have different ones."""
    tensor = tensor.detach()
    is_small_float = tensor.is_floating_point() and tensor.element_size() == 1
    return (tensor.view(torch.uint8) if is_small_float else tensor).cpu().contiguous()


class _OperatorWatcher(TorchFunctionMode):
    """Sees torch's operators, under whatever name the model has imported them."""

    def __init__(self, recorder: _Recorder, kernels: Collection[str]) -> None:
        super().__init__()
        self._recorder, self._kernels = recorder, kernels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in self._kernels:
            return self._recorder.call(name, func, args, kwargs or {})
        return func(*args, **kwargs or {})


def _wrap_functions(recorder: _Recorder, kernels: Collection[str], restoring: ExitStack) -> None:
    """For kernels that are Python functions, in each module that has one."""

    def wrapped(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return wraps(function)(lambda *args, **keywords: recorder.call(name, function, args, keywords))

    for members in [vars(module) for module in list(sys.modules.values()) if inspect.ismodule(module)]:
        for name in members.keys() & kernels:
            if inspect.isfunction(function := members[name]) and not inspect.isgeneratorfunction(function):
                members[name] = wrapped(name, function)
                restoring.callback(members.__setitem__, name, function)
