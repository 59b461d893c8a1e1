"""The seeded faults. They know inputs by role alone, so they fit every operator."""

from collections.abc import Callable

import torch
from torch import Tensor

from mc2_harness.op_interface.truth import Truth
from mc2_harness.op_interface.uploads import Upload
from mc2_harness.op_interface.values import Value
from mc2_harness.results.record import Fault
from mc2_harness.tensors import alterations
from mc2_harness.tensors.alterations import ROWS, TERMS, altered, narrowed, taken_from, without_inner, zeroed
from mc2_harness.tensors.formats import FP32
from mc2_harness.tensors.specs import HostInputs, Role, TensorSpec
from mc2_harness.tools.selftest.rig import Returned, Rig, Wrapper

Applies = Callable[[Rig], object]
FAULTS: list[Wrapper] = []

_OPERANDS = (Role.LEFT, Role.RIGHT)
_TILE = 16


def _always(_: Rig) -> bool:
    return True


def _has(role: Role) -> Applies:
    return lambda rig: rig.with_role(role)


def _several_ranks(rig: Rig) -> bool:
    return rig.group.size > 1


def _several_rows(rig: Rig) -> bool:
    """More than one from each rank: otherwise a row is a rank's whole block."""
    return rig.rows >= 2 * rig.group.size


def _gathers_plain_rows(rig: Rig) -> bool:
    return _several_ranks(rig) and rig.operator.gathers_rows and not rig.with_role(Role.SCALE)


def _interleaves_ranks(rig: Rig) -> bool:
    """Whether its output's rows are ordered by batch, expert or index first, and by rank only then."""
    batched = (Role.LEFT, Role.RIGHT) if rig.operator.gathers_rows else (Role.RIGHT,)
    return bool(rig.with_role(Role.INDEX)) or any(len(spec.shape) > 2 for spec in rig.with_role(*batched))


def _wide_operands(rig: Rig) -> bool:
    return any(spec.format.bits >= 16 for spec in rig.with_role(Role.LEFT))


def kernel(
    fault: Fault, description: str, wrap: Callable[[Rig, Upload], Returned], applies: Applies = _always
) -> None:
    FAULTS.append(Wrapper(description, fault, wrap, applies))


def output(
    fault: Fault, description: str, edit: Callable[[Rig, Tensor], Tensor | None], applies: Applies = _always
) -> None:
    kernel(
        fault, description, lambda rig, upload: rig.edited(upload, lambda matrix: edit(rig, matrix)), applies
    )


def inputs(
    fault: Fault, description: str, alter: Callable[[Rig, HostInputs], HostInputs], applies: Applies = _always
) -> None:
    kernel(fault, description, lambda rig, upload: rig.real_on(alter(rig, upload.host)), applies)


def by_role(
    fault: Fault,
    description: str,
    roles: tuple[Role, ...],
    alter: Callable[[Tensor, TensorSpec], Tensor],
    applies: Applies,
) -> None:
    inputs(fault, description, lambda rig, x: altered(rig.specs, x, roles, alter), applies)


def _nudge(matrix: Tensor, rows: slice | int, columns: slice | int) -> None:
    """Adds half the output's RMS."""
    matrix[rows, columns] += matrix.float().nan_to_num(0, 0, 0).square().mean().sqrt() / 2


def _of_rank(rig: Rig, values: Tensor, rank: int) -> Tensor:
    return Truth(rig.group).all_gather(Value(values[None], FP32)).data[rank % rig.group.size]


def _retyped(rig: Rig, upload: Upload) -> Returned:
    outputs = rig.real(upload)
    return outputs | {rig.main: outputs[rig.main].to(torch.half if rig.format is FP32 else torch.float)}


def _last_column_cut(rig: Rig, upload: Upload) -> Returned:
    outputs = rig.real(upload)
    return outputs | {rig.main: outputs[rig.main][..., :-1]}


kernel("shape-or-dtype", "returns another dtype", _retyped)
kernel("shape-or-dtype", "is a column short", _last_column_cut)
output(
    "non-finite",
    "writes one NaN",
    lambda rig, y: y.put(torch.tensor(3), y.new_tensor(torch.nan)) if rig.is_receiver else y,
)
output("non-finite", "writes a row of infinities", lambda _, y: y.index_fill(0, torch.tensor(0), torch.inf))


def _overwrite(rig: Rig, upload: Upload, past_the_end: bool) -> Returned:
    outputs = rig.real(upload)
    target = upload.tensors[rig.with_role(*ROWS)[0].name]
    if rig.is_sender:
        end = target.storage_offset() + target.numel()
        target.as_strided((1,), (1,), end if past_the_end else end - 1).view(torch.uint8).fill_(0x55)
    return outputs


kernel("input-modified", "writes into its input", lambda rig, upload: _overwrite(rig, upload, False))
kernel("input-modified", "writes past its input", lambda rig, upload: _overwrite(rig, upload, True))


def _in_workspace(rig: Rig, upload: Upload) -> Returned:
    outputs = rig.real(upload)
    return outputs | {rig.main: rig.kept.setdefault("workspace", outputs[rig.main]).copy_(outputs[rig.main])}


def _last_tile_unwritten(rig: Rig, upload: Upload) -> Returned:
    blank = torch.empty(rig.shapes[rig.group.rank], dtype=rig.format.stored, device=rig.device.torch_device)
    outputs = rig.real(upload)
    blank[..., :-_TILE] = outputs[rig.main][..., :-_TILE]
    return outputs | {rig.main: blank}


kernel("aliased", "returns its workspace", _in_workspace)
kernel("unwritten", "skips the last tile", _last_tile_unwritten)
output(
    "unwritten",
    "leaves the last tile at zero",
    lambda _, y: torch.nn.functional.pad(y[:, :-_TILE], (0, _TILE)),
)


def _previous_rows(rig: Rig, x: HostInputs) -> HostInputs:
    previous, rig.kept = rig.kept or x, x
    return taken_from(rig.specs, x, previous, ROWS) if rig.is_sender else x


output("stale", "repeats its first result", lambda rig, y: rig.kept.setdefault("first", y).clone())
inputs("stale", "reads one rank's rows of the call before", _previous_rows)
inputs(
    "missing-rank",
    "drops one rank",
    lambda rig, x: zeroed(rig.specs, x, TERMS if rig.is_sender else ()),
    _several_ranks,
)
inputs(
    "duplicated-rank",
    "counts one rank twice",
    lambda rig, x: altered(
        rig.specs, x, TERMS if rig.is_sender else (), lambda t, spec: spec.format.round(2 * t.float())
    ),
    lambda rig: _several_ranks(rig) and rig.is_computed and not rig.operator.gathers_rows,
)
inputs(
    "duplicated-rank",
    "gathers rank 0's rows twice",
    lambda rig, x: altered(
        rig.specs,
        x,
        (Role.LEFT,),
        lambda t, _: _of_rank(rig, t, 0 if rig.group.rank == 1 else rig.group.rank),
    ),
    _gathers_plain_rows,
)
output(
    "rank-order",
    "rotates the ranks' row blocks",
    lambda rig, y: y.roll(len(y) // rig.group.size, 0),
    lambda rig: _several_ranks(rig) and rig.rows % rig.group.size == 0 and not _interleaves_ranks(rig),
)
inputs(
    "rank-order",
    "gathers in rotated order",
    lambda rig, x: altered(rig.specs, x, [Role.LEFT], lambda t, _: _of_rank(rig, t, rig.group.rank + 1)),
    _gathers_plain_rows,
)
output(
    "rank-order",
    "delivers to the neighbour",
    lambda rig, y: _of_rank(rig, y, rig.group.rank + 1),
    lambda rig: (
        _several_ranks(rig) and not rig.is_replicated and len({tuple(shape) for shape in rig.shapes}) == 1
    ),
)

inputs("bias", "drops the addends", lambda rig, x: zeroed(rig.specs, x, [Role.ADDEND]), _has(Role.ADDEND))
inputs(
    "bias",
    "adds them on rank 0 only",
    lambda rig, x: zeroed(rig.specs, x, [Role.ADDEND] if rig.group.rank else []),
    lambda rig: _several_ranks(rig) and rig.with_role(Role.ADDEND),
)
by_role("bias", "shifts them by a column", (Role.ADDEND,), lambda t, _: t.roll(1, -1), _has(Role.ADDEND))

output("scale", "is 5% too large", lambda _, y: y * 1.05)
output("scale", "averages the ranks", lambda rig, y: y / rig.group.size, _several_ranks)
by_role("scale", "ignores the scales", (Role.SCALE,), lambda t, _: torch.ones_like(t), _has(Role.SCALE))
by_role(
    "scale",
    "shifts the scales by one",
    (Role.SCALE,),
    lambda t, _: t.flatten().roll(1).view(t.shape),
    lambda rig: any(max(spec.shape) > 3 for spec in rig.with_role(Role.SCALE)),
)
inputs(
    "scale",
    "uses rank 0's scales everywhere",
    lambda rig, x: altered(rig.specs, x, [Role.SCALE], lambda t, _: _of_rank(rig, t, 0)),
    lambda rig: _several_ranks(rig) and rig.with_role(Role.SCALE),
)

inputs(
    "inner-tail",
    "loses the last k",
    lambda rig, x: without_inner(rig.specs, x, slice(-1, None)),
    _has(Role.RIGHT),
)
inputs(
    "inner-tail",
    "loses the last tile of K",
    lambda rig, x: without_inner(rig.specs, x, slice(-_TILE, None)),
    _has(Role.RIGHT),
)

by_role("layout", "ignores the weight's strides", (Role.RIGHT,), alterations.misread, _has(Role.RIGHT))
by_role(
    "layout",
    "swaps packed nibbles",
    (Role.RIGHT,),
    alterations.nibbles_swapped,
    lambda rig: any(spec.format.bits == 4 for spec in rig.with_role(Role.RIGHT)),
)
by_role(
    "layout",
    "routes rows to the next expert",
    (Role.RIGHT,),
    alterations.next_expert,
    lambda rig: any(len(spec.shape) == 3 and spec.shape[0] > 1 for spec in rig.with_role(Role.RIGHT)),
)
output("layout", "writes its output transposed", lambda _, y: y.T.contiguous(), lambda rig: rig.rows > 1)


def _narrow_accumulator(rig: Rig, upload: Upload) -> Returned:
    """Rounds the sums over each half of K to the output's format before it adds them."""
    half = rig.with_role(Role.LEFT)[0].shape[-1] // 2
    first = rig.real_on(without_inner(rig.specs, upload.host, slice(half, None)))
    second = rig.real_on(zeroed(rig.specs, without_inner(rig.specs, upload.host, slice(half)), [Role.ADDEND]))
    return rig.real(upload) | {rig.main: first[rig.main] + second[rig.main]}


def _fewer_bits(values: Tensor, spec: TensorSpec) -> Tensor:
    return narrowed(values, 10 if spec.format is FP32 else spec.format.mantissa_bits - 3)


kernel(
    "low-precision",
    "accumulates in 16 bits",
    _narrow_accumulator,
    lambda rig: _wide_operands(rig) and rig.format is not FP32 and rig.operator.linear_in_columns,
)
by_role("low-precision", "narrows its operands", _OPERANDS, _fewer_bits, _wide_operands)
output("low-precision", "keeps 2 mantissa bits", lambda _, y: narrowed(y, 2), lambda rig: rig.is_computed)

output("region", "gets the last row wrong", lambda _, y: _nudge(y, -1, slice(None)), _several_rows)
output(
    "region", "gets the last column wrong", lambda _, y: _nudge(y, slice(None), -1), lambda rig: rig.rows >= 8
)
output(
    "region",
    "gets a tile wrong on one rank",
    lambda rig, y: _nudge(y, slice(8), slice(8, 24)) if rig.is_receiver else y,
)
output("region", "repeats a row", lambda _, y: torch.cat([y[:1], y[:1], y[2:]])[: len(y)], _several_rows)
output(
    "isolated",
    "gets one element wrong on one rank",
    lambda rig, y: _nudge(y, -1, 5) if rig.is_receiver else y,
)
output(
    "nondeterministic",
    "gets another element wrong each time",
    lambda rig, y: _nudge(y, 0, rig.calls % rig.columns),
)
