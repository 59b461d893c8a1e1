"""Turns a kernel's Python function into a torch operator that compiles.

A kernel is a generator. It checks its arguments, allocates its outputs and yields them; what follows the
yield fills them. The meta kernel is the same function stopped at the yield, so the two cannot disagree, and
every refusal comes before the first collective.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor

from mc2_harness.devices.cpu_kernels.checks import Refusal

Kernel = Callable[..., Iterator[Any]]

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    list[Tensor]: "Tensor[]",
    int: "int",
    list[int]: "int[]",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
}

# Not custom_op, whose first call costs each worker seconds.
_library = torch.library.Library("mc2_cpu", "DEF")


def register(kernel: Kernel) -> Callable[..., Any]:
    name = kernel.__name__
    _library.define(name + _schema(inspect.signature(kernel)))
    _library.impl(name, partial(_call, kernel, True), "CompositeExplicitAutograd")
    _library.impl(name, partial(_call, kernel, False), "Meta")
    operator: Callable[..., Any] = getattr(torch.ops.mc2_cpu, name).default
    vars(operator)["__signature__"] = inspect.signature(kernel)  # a capture names the arguments by it
    return operator


def _call(kernel: Kernel, compute: bool, /, *args: Any, **kwargs: Any) -> Any:
    steps = kernel(*args, **kwargs)
    try:
        outputs = next(steps)
        if compute:
            next(steps, None)
    except Refusal as refusal:
        raise RuntimeError(refusal.worded_for(kernel.__name__)) from None
    return outputs


def _schema(signature: inspect.Signature) -> str:
    arguments: list[str] = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        optional = type(None) in get_args(parameter.annotation)
        kind = _SCHEMA_TYPES[get_args(parameter.annotation)[0] if optional else parameter.annotation]
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        arguments.append(f"{kind}{'?' * optional} {parameter.name}{default}")
    (outputs,) = get_args(signature.return_annotation)
    # As in torch_npu, an output that may be None is still declared a Tensor.
    returns = _SCHEMA_TYPES.get(outputs) or f"({', '.join(['Tensor'] * len(get_args(outputs)))})"
    return f"({', '.join(arguments)}) -> {returns}"
