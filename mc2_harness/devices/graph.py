"""Runs kernels as compiled graphs.

Only the kernel's call is traced. An operator's own Python stays outside, so a graph break is always the
kernel's, and old releases of dynamo need not understand the harness.
"""

import importlib
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from mc2_harness import torch_compat
from mc2_harness.devices.device import Device, Kernel
from mc2_harness.errors import InputError
from mc2_harness.torch_compat import tree_flatten, tree_unflatten

FRACTAL_NZ = 29


class RanEagerly(Exception):
    """A call that should have gone through a compiled graph did not."""


def import_compiler(device: str) -> None:
    """Takes seconds, so it is done once, before the workers are forked."""
    torch_compat.import_dynamo()
    if device == "npu":
        try:
            # torch_npu loads it when asked for its spec, which Python 3.10's import_module does not do.
            importlib.import_module("torchair").__spec__  # noqa: B018
        except Exception as error:
            raise InputError(f"graph scenes need torchair, which does not load: {error}") from error


class Graph:
    """The compiled calls of one case."""

    def __init__(
        self,
        device: Device,
        dynamic: bool,
        compiling: Callable[[], AbstractContextManager[None]],
        meet: Callable[[], object],
    ) -> None:
        """`meet` waits for the other ranks, so that none counts their compilation as its running time."""
        # Names and counts are frozen into a graph, and dynamo gives up at the ninth variant of a function.
        torch.compiler.reset()
        self._device = device
        self._dynamic = dynamic
        self._compiling = compiling
        self._meet = meet
        self._device_backend = device.graph_backend()
        self._pause = ExitStack()
        self._runs = 0
        self._has_met = False
        self._nz: Collection[int] = ()

    @contextmanager
    def required(self, nz: Collection[Tensor]) -> Iterator[None]:
        """Something inside must run as a graph. The `nz` tensors enter it in the NZ layout."""
        self._nz = {tensor.data_ptr() for tensor in nz if tensor.numel()}
        runs = self._runs
        yield
        if self._runs == runs:
            raise RanEagerly(
                "the kernel did not run as a compiled graph. "
                "Is TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE set?"
            )

    def compiled(self, kernel: Kernel) -> Kernel:
        return lambda *args, **kwargs: self._call(kernel, (args, kwargs))

    def _call(self, kernel: Kernel, arguments: object) -> Any:
        leaves, structure = tree_flatten(arguments)
        # torchair would copy a transposed input, so the graph takes it as stored and transposes it itself.
        orders = {place: _stored_order(leaf) for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        stored = [self._as_stored(leaves[place], order) for place, order in orders.items()]
        inverses = [(place, _inverse(order)) for place, order in orders.items()]
        constants = [None if place in orders else leaf for place, leaf in enumerate(leaves)]

        def traced(*tensors: Tensor) -> Any:
            given = list(constants)
            for index, (place, inverse) in enumerate(inverses):
                given[place] = tensors[index].permute(inverse) if inverse else tensors[index]
            args, kwargs = tree_unflatten(given, structure)
            return kernel(*args, **kwargs)

        with self._pause, torch_compat.tracing_with_constant_ints():
            self._pause.enter_context(self._compiling())
            return torch.compile(traced, backend=self._backend, fullgraph=True, dynamic=self._dynamic)(
                *stored
            )

    def _backend(self, module: torch.fx.GraphModule, example_inputs: list[Any]) -> Kernel:
        compiled = self._device_backend(module, example_inputs)
        may_compile = self._device.compiles_in_first_run

        def run(*inputs: Any) -> Any:
            nonlocal may_compile
            self._runs += 1
            if not self._has_met:
                self._has_met = True
                self._meet()
            if not may_compile:
                self._pause.close()
            may_compile = False
            return compiled(*inputs)

        return run

    def _as_stored(self, tensor: Tensor, order: list[int]) -> Tensor:
        # Detached, or dynamo would also trace the buffer that the tensor is a view of.
        stored = (tensor.permute(order) if order else tensor).detach()
        if stored.data_ptr() not in self._nz:
            return stored
        cast: Tensor = self._device.find_kernel("npu_format_cast")(stored.clone(), FRACTAL_NZ)
        return cast


def _stored_order(tensor: Tensor) -> list[int]:
    """The axes from the slowest to the fastest; empty for a contiguous tensor."""
    return [] if tensor.is_contiguous() else sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
