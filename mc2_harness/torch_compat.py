"""Every use of a private name of torch. Check this file first when a new release of torch breaks the tool."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.distributed import ProcessGroup, get_rank
from torch.distributed.distributed_c10d import _get_process_group_name
from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = [
    "aot_eager_backend",
    "collectives_begun",
    "graph_break",
    "group_name",
    "hccl_communicator_name",
    "import_dynamo",
    "tracing_with_constant_ints",
    "tree_flatten",
    "tree_unflatten",
]


def group_name(group: ProcessGroup) -> str:
    return _get_process_group_name(group)


def collectives_begun(group: ProcessGroup) -> int | None:
    """None when this release of torch, or the group's backend, does not count them."""
    try:
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):
        return None


def hccl_communicator_name(group: ProcessGroup) -> str:
    backend = group._get_backend(torch.device("npu"))
    return str(backend.get_hccl_comm_name(get_rank()))  # type: ignore[attr-defined]


def import_dynamo() -> None:
    importlib.import_module("torch._dynamo.backends.debugging")


def aot_eager_backend() -> Callable[..., Any]:
    return torch._dynamo.backends.registry.lookup_backend("aot_eager")


def graph_break() -> tuple[type[Exception], ...]:
    """What dynamo raises for code that it cannot trace. A process group's methods give the second."""
    return torch._dynamo.exc.Unsupported, torch._dynamo.exc.InternalTorchDynamoError


def tracing_with_constant_ints() -> AbstractContextManager[Any]:
    """Sizes may be dynamic and depend on the data. Integer arguments are constants of the graph."""
    settings: AbstractContextManager[Any] = torch._dynamo.config.patch(
        specialize_int=True, capture_dynamic_output_shape_ops=True
    )
    return settings
