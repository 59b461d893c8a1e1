"""Adds a fault to the list: in the whole kernel, in its output, or in the inputs that it reads."""

from collections.abc import Callable

from torch import Tensor

from mc2_harness.results.record import Fault
from mc2_harness.tensors.alterations import altered
from mc2_harness.tensors.specs import HostInputs, Role, TensorSpec
from mc2_harness.tools.selftest.conditions import (
    Applies,
    always,
)
from mc2_harness.tools.selftest.injector import FaultInjector, Returned, Wrapper
from mc2_harness.verdict.uploads import Upload

SEEDED: list[Wrapper] = []


def kernel(
    fault: Fault,
    description: str,
    wrap: Callable[[FaultInjector, Upload], Returned],
    applies: Applies = always,
) -> None:
    SEEDED.append(Wrapper(description, fault, wrap, applies))


def output(
    fault: Fault,
    description: str,
    edit: Callable[[FaultInjector, Tensor], Tensor | None],
    applies: Applies = always,
) -> None:
    kernel(
        fault,
        description,
        lambda injector, upload: injector.edited(upload, lambda matrix: edit(injector, matrix)),
        applies,
    )


def inputs(
    fault: Fault,
    description: str,
    alter: Callable[[FaultInjector, HostInputs], HostInputs],
    applies: Applies = always,
) -> None:
    kernel(
        fault, description, lambda injector, upload: injector.real_on(alter(injector, upload.host)), applies
    )


def by_role(
    fault: Fault,
    description: str,
    roles: tuple[Role, ...],
    alter: Callable[[Tensor, TensorSpec], Tensor],
    applies: Applies,
) -> None:
    inputs(fault, description, lambda injector, x: altered(injector.specs, x, roles, alter), applies)
