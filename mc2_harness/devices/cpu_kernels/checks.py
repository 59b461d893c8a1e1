"""How the kernels refuse arguments.

`require` is for what makes no sense. `documented` is for CANN's limits on what the cpu could compute anyway.
Sizes may be symbolic here, so they are compared and never hashed.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2_harness.devices.groups import process_group
from mc2_harness.tensors.formats import BF16, E4M3, E5M2, FP16, FP32, HIF8, Format, format_named_by

HALF = (FP16, BF16)
WIDE_FLOATS = (FP16, BF16, FP32)
FP8 = (E4M3, E5M2)
BYTE_FLOATS = (E4M3, E5M2, HIF8)
MAX_AXIS = 65535

_limits_enforced = False


class Refusal(Exception):
    """Says what is wrong with the arguments. Callers see it as a RuntimeError worded like CANN's."""

    def worded_for(self, entry: str) -> str:
        return f"call {entry} failed on the cpu device, error code is 161002, EZ1001: {self}"


def enforce_documented_limits(enforced: bool) -> None:
    """Whether this process's kernels also refuse the sizes and dtypes that CANN's documents rule out."""
    global _limits_enforced
    _limits_enforced = enforced


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise Refusal(problem)


def documented(holds: bool, problem: str) -> None:
    if _limits_enforced and not holds:
        raise Refusal(f"{problem} (a documented limit of CANN)")


def documented_range(name: str, size: int, low: int, high: int) -> None:
    documented(low <= size <= high, f"{name} must lie in [{low}, {high}], not be {size}")


def given(name: str, tensor: Tensor | None, reason: str) -> Tensor:
    if tensor is None:
        raise Refusal(f"{name} is needed {reason}")
    return tensor


def absent(reason: str, /, **arguments: object) -> None:
    for name, value in arguments.items():
        require(value is None, f"{name} cannot be given {reason}")


def one_of(name: str, value: object, *legal: object) -> None:
    require(value in legal, f"{name} must be {' or '.join(map(repr, legal))}, not {value!r}")


def dimensions(name: str, tensor: Tensor, *legal: int) -> None:
    require(
        tensor.dim() in legal, f"{name} must have {' or '.join(map(str, legal))} axes, not {tensor.dim()}"
    )


def has_shape(tensor: Tensor, shape: Sequence[int]) -> bool:
    return tensor.dim() == len(shape) and tuple(tensor.shape) == tuple(shape)


def shaped(name: str, tensor: Tensor, *legal: Sequence[int]) -> None:
    if not any(has_shape(tensor, shape) for shape in legal):
        shapes = " or ".join(dict.fromkeys(str(list(shape)) for shape in legal))
        raise Refusal(f"{name} must have shape {shapes}, not {list(tensor.shape)}")


def divides(name: str, size: int, ranks: int) -> int:
    require(size % ranks == 0, f"{name} ({size}) must be divisible by the {ranks} ranks")
    return size // ranks


def named_format(name: str, dtype: torch.dtype | int, legal: Sequence[Format]) -> Format:
    try:
        found = format_named_by(dtype)
    except ValueError as error:
        raise Refusal(f"{name}: {error}") from None
    require(found in legal, f"{name} must be {' or '.join(each.name for each in legal)}, not {found.name}")
    return found


def typed(name: str, tensor: Tensor, legal: Sequence[Format], code: int | None = None) -> Format:
    found = named_format(name, tensor.dtype if code is None else code, legal)
    fits = tensor.element_size() == found.stored.itemsize
    require(fits, f"{name} is a {tensor.dtype} tensor, which cannot be read as {found.name}")
    return found


def communicator(hcom: str, world_size: int | None = None, comm_mode: str | None = None) -> ProcessGroup:
    one_of("comm_mode", comm_mode, None, "ai_cpu", "aiv", "ccu")
    try:
        group = process_group(hcom)
    except LookupError as error:
        raise Refusal(str(error)) from None
    require(world_size in (None, group.size()), f"{hcom!r} has {group.size()} ranks, not {world_size}")
    return group
