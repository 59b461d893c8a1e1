"""A kernel's arguments by name, as a capture holds them."""

import importlib
import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mc2_harness.devices.entries import ENTRIES
from mc2_harness.op_interface.seen_calls import plain_dtype
from mc2_harness.tensors.formats import format_named_by

GROUP_ARGUMENTS = ("hcom", "hcomm", "group_ep")
# With this and its size, a call runs on a grid of EP and TP groups.
TP_ARGUMENT, TP_SIZE_ARGUMENT = "group_tp", "group_tp_worldsize"
SIZE_ARGUMENTS = ("world_size", "ep_world_size")


@cache
def _parameters(kernel: str) -> Mapping[str, inspect.Parameter]:
    """The cpu device's kernels have the signatures of the real ones."""
    return inspect.signature(getattr(importlib.import_module(ENTRIES[kernel].cpu_module), kernel)).parameters


def by_name(
    kernel: str, args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and the other arguments with their defaults. A list's tensors are `name.0`, `name.1`..."""
    parameters = _parameters(kernel)
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    tensors, settings = {}, {}
    for name, value in {**defaults, **dict(zip(parameters, args, strict=False)), **keywords}.items():
        if isinstance(value, Tensor):
            tensors[name] = value
        elif isinstance(value, list | tuple) and value and all(isinstance(each, Tensor) for each in value):
            tensors |= {f"{name}.{place}": each for place, each in enumerate(value)}
        else:
            settings[name] = _setting(name, value)
    return tensors, settings


def is_transposed(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and not tensor.is_contiguous() and tensor.mT.is_contiguous()


def _setting(name: str, value: Any) -> Any:
    """As JSON."""
    if isinstance(value, torch.dtype):
        return plain_dtype(str(value))
    if isinstance(value, int) and name.endswith("_dtype"):
        with suppress(ValueError):
            return format_named_by(value).name
    if isinstance(value, dist.ProcessGroup):
        return f"ranks {dist.get_process_group_ranks(value)}"
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_setting(name, each) for each in value]
    return value if value is None or isinstance(value, str | int | float) else type(value).__name__
