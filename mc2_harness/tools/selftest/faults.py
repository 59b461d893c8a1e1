"""The seeded faults. They know inputs by role alone, so they fit every operator."""

from copy import copy

import torch
from torch import Tensor

from mc2_harness.golden.truth import Truth
from mc2_harness.golden.values import Value
from mc2_harness.tensors import alterations
from mc2_harness.tensors.alterations import ROWS, TERMS, altered, narrowed, taken_from, without_inner, zeroed
from mc2_harness.tensors.formats import FP32
from mc2_harness.tensors.specs import HostInputs, Role, TensorSpec
from mc2_harness.tools.selftest.conditions import (
    OPERANDS,
    gathers_plain_rows,
    gives_floats,
    has,
    holds,
    interleaves_ranks,
    is_lowest_code,
    is_subnormal,
    lists_arrivals,
    pairs_of,
    several_ranks,
    several_rows,
    wide_operands,
)
from mc2_harness.tools.selftest.injector import FaultInjector, Returned
from mc2_harness.tools.selftest.routing_faults import ROUTING_FAULTS
from mc2_harness.tools.selftest.seeding import SEEDED, by_role, inputs, kernel, output
from mc2_harness.verdict.uploads import Upload, as_bytes

_TILE = 16


def _nudge(matrix: Tensor, rows: slice | int, columns: slice | int) -> None:
    """Adds half the output's RMS."""
    matrix[rows, columns] += matrix.float().nan_to_num(0, 0, 0).square().mean().sqrt() / 2


def _of_rank(injector: FaultInjector, values: Tensor, rank: int) -> Tensor:
    """Values whose shape differs between the ranks stay as they are."""
    if len(set(map(tuple, injector.group.share(values.shape)))) > 1:
        return values
    return Truth(injector.group).all_gather(Value(values[None], FP32)).data[rank % injector.group.size]


def _retyped(injector: FaultInjector, upload: Upload) -> Returned:
    outputs = injector.real(upload)
    return outputs | {
        injector.main: outputs[injector.main].to(torch.half if injector.format is FP32 else torch.float)
    }


def _last_column_cut(injector: FaultInjector, upload: Upload) -> Returned:
    outputs = injector.real(upload)
    return outputs | {injector.main: outputs[injector.main][..., :-1]}


kernel("shape-or-dtype", "returns another dtype", _retyped)
kernel("shape-or-dtype", "is a column short", _last_column_cut)
output(
    "non-finite",
    "writes one NaN",
    lambda injector, y: y.put(torch.tensor(3), y.new_tensor(torch.nan)) if injector.is_receiver else y,
    gives_floats,
)
output(
    "non-finite",
    "writes a row of infinities",
    lambda _, y: y.index_fill(0, torch.tensor(0), torch.inf),
    gives_floats,
)


def _overwrite(injector: FaultInjector, upload: Upload, past_the_end: bool) -> Returned:
    outputs = injector.real(upload)
    target = upload.tensors[injector.with_role(*ROWS)[0].name]
    if injector.is_sender:
        end = target.storage_offset() + target.numel()
        target.as_strided((1,), (1,), end if past_the_end else end - 1).view(torch.uint8).fill_(0x55)
    return outputs


kernel(
    "input-modified", "writes into its input", lambda injector, upload: _overwrite(injector, upload, False)
)
kernel("input-modified", "writes past its input", lambda injector, upload: _overwrite(injector, upload, True))


def _in_workspace(injector: FaultInjector, upload: Upload) -> Returned:
    outputs = injector.real(upload)
    main = outputs[injector.main]
    return outputs | {injector.main: injector.first("workspace", main).copy_(main)}


def _last_tile_unwritten(injector: FaultInjector, upload: Upload) -> Returned:
    blank = torch.empty(
        injector.outputs[injector.main].shape,
        dtype=injector.format.stored,
        device=injector.device.torch_device,
    )
    outputs = injector.real(upload)
    blank[..., :-_TILE] = outputs[injector.main][..., :-_TILE]
    return outputs | {injector.main: blank}


def _in_two_workspaces(injector: FaultInjector, upload: Upload) -> Returned:
    outputs = injector.real(upload)
    workspace = injector.first(f"workspace {injector.calls % 2}", outputs[injector.main])
    return outputs | {injector.main: workspace.copy_(outputs[injector.main])}


def _reads_past_the_end(injector: FaultInjector, upload: Upload) -> Returned:
    source = upload.tensors[injector.with_role(*ROWS)[0].name]
    memory = source.as_strided((source.untyped_storage().nbytes() // source.element_size(),), (1,), 0)
    beyond = as_bytes(memory)[-2:].cpu().view(torch.float16).item()
    return injector.edited(upload, lambda matrix: torch.cat([matrix[:, :-1], matrix[:, -1:] + 0 * beyond], 1))


def _from_start_of_storage(injector: FaultInjector, upload: Upload) -> Returned:
    name, shifted = _with_offset(injector)[0], copy(upload)
    tensor = upload.tensors[name]
    shifted.tensors = upload.tensors | {name: tensor.as_strided(tensor.shape, tensor.stride(), 0)}
    return injector.real(shifted)


def _with_offset(injector: FaultInjector) -> list[str]:
    return [spec.name for spec in injector.with_role(*ROWS) if spec.format.bits > 4]


def _cached_by_address(injector: FaultInjector, upload: Upload) -> Returned:
    name = injector.with_role(Role.RIGHT, *ROWS)[-1].name
    # Holding the tensor keeps any other from getting its address.
    injector.kept[f"tensor {id(upload.tensors[name])}"] = upload.tensors[name]
    cached = injector.kept.setdefault(f"values {id(upload.tensors[name])}", upload.host[name])
    return injector.real_on(upload.host | {name: cached})


kernel("aliased", "returns its workspace", _in_workspace)
kernel("aliased", "takes turns between two workspaces", _in_two_workspaces)
kernel("out-of-bounds", "multiplies what lies past its input by 0", _reads_past_the_end, gives_floats)
kernel("storage-offset", "reads an input from the start of its storage", _from_start_of_storage, _with_offset)
kernel("stale", "caches an input by its address", _cached_by_address)
kernel("unwritten", "skips the last tile", _last_tile_unwritten)
output(
    "unwritten",
    "leaves the last tile at zero",
    lambda _, y: torch.nn.functional.pad(y[:, :-_TILE], (0, _TILE)),
)


def _previous_rows(injector: FaultInjector, x: HostInputs) -> HostInputs:
    previous = x | injector.kept
    injector.kept.update(x)
    return taken_from(injector.specs, x, previous, ROWS) if injector.is_sender else x


output("stale", "repeats its first result", lambda injector, y: injector.first("result", y).clone())
inputs("stale", "reads one rank's rows of the call before", _previous_rows)
inputs(
    "missing-rank",
    "drops one rank",
    lambda injector, x: zeroed(injector.specs, x, TERMS if injector.is_sender else ()),
    several_ranks,
)
inputs(
    "duplicated-rank",
    "counts one rank twice",
    lambda injector, x: altered(
        injector.specs,
        x,
        TERMS if injector.is_sender else (),
        lambda t, spec: spec.format.round(2 * t.float()),
    ),
    lambda injector: (
        several_ranks(injector)
        and injector.is_computed
        and not injector.traits.gathers_rows
        and not pairs_of(injector)
    ),
)
inputs(
    "duplicated-rank",
    "gathers rank 0's rows twice",
    lambda injector, x: altered(
        injector.specs,
        x,
        (Role.LEFT,),
        lambda t, _: _of_rank(injector, t, 0 if injector.group.rank == 1 else injector.group.rank),
    ),
    gathers_plain_rows,
)
output(
    "rank-order",
    "rotates the ranks' row blocks",
    lambda injector, y: y.roll(len(y) // injector.group.size, 0),
    lambda injector: (
        several_ranks(injector)
        and injector.rows % injector.group.size == 0
        and not interleaves_ranks(injector)
    ),
)
inputs(
    "rank-order",
    "gathers in rotated order",
    lambda injector, x: altered(
        injector.specs, x, [Role.LEFT], lambda t, _: _of_rank(injector, t, injector.group.rank + 1)
    ),
    gathers_plain_rows,
)
output(
    "rank-order",
    "delivers to the neighbour",
    lambda injector, y: _of_rank(injector, y, injector.group.rank + 1),
    lambda injector: (
        several_ranks(injector)
        and not injector.is_replicated
        and len({tuple(shape) for shape in injector.shapes}) == 1
    ),
)

inputs(
    "bias",
    "drops the addends",
    lambda injector, x: zeroed(injector.specs, x, [Role.ADDEND]),
    has(Role.ADDEND),
)
inputs(
    "bias",
    "adds them on rank 0 only",
    lambda injector, x: zeroed(injector.specs, x, [Role.ADDEND] if injector.group.rank else []),
    lambda injector: several_ranks(injector) and injector.with_role(Role.ADDEND),
)
by_role("bias", "shifts them by a column", (Role.ADDEND,), lambda t, _: t.roll(1, -1), has(Role.ADDEND))

output("scale", "is 5% too large", lambda _, y: y * 1.05)
output("scale", "averages the ranks", lambda injector, y: y / injector.group.size, several_ranks)
by_role("scale", "ignores the scales", (Role.SCALE,), lambda t, _: torch.ones_like(t), has(Role.SCALE))
by_role(
    "scale",
    "shifts the scales by one",
    (Role.SCALE,),
    lambda t, _: t.flatten().roll(1).view(t.shape),
    lambda injector: any(max(spec.shape) > 3 for spec in injector.with_role(Role.SCALE)),
)
inputs(
    "scale",
    "uses rank 0's scales everywhere",
    lambda injector, x: altered(injector.specs, x, [Role.SCALE], lambda t, _: _of_rank(injector, t, 0)),
    lambda injector: several_ranks(injector) and injector.with_role(Role.SCALE),
)

inputs(
    "inner-tail",
    "loses the last k",
    lambda injector, x: without_inner(injector.specs, x, slice(-1, None)),
    has(Role.RIGHT),
)
inputs(
    "inner-tail",
    "loses the last tile of K",
    lambda injector, x: without_inner(injector.specs, x, slice(-_TILE, None)),
    has(Role.RIGHT),
)

by_role("layout", "ignores the weight's strides", (Role.RIGHT,), alterations.misread, has(Role.RIGHT))
by_role(
    "layout",
    "swaps packed nibbles",
    (Role.RIGHT,),
    alterations.nibbles_swapped,
    lambda injector: any(spec.format.bits == 4 for spec in injector.with_role(Role.RIGHT)),
)
by_role(
    "layout",
    "routes rows to the next expert",
    (Role.RIGHT,),
    alterations.next_expert,
    lambda injector: any(
        len(spec.shape) == 3 and spec.shape[0] > 1 for spec in injector.with_role(Role.RIGHT)
    ),
)
output(
    "layout",
    "writes its output transposed",
    lambda _, y: y.T.contiguous(),
    lambda injector: injector.rows > 1,
)


by_role(
    "input-values",
    "negates the lowest integer code",
    OPERANDS,
    lambda t, spec: t.masked_fill(is_lowest_code(t, spec), spec.format.largest),
    holds(is_lowest_code),
)
by_role(
    "input-values",
    "decodes subnormal codes as 1",
    OPERANDS,
    lambda t, spec: t.masked_fill(is_subnormal(t, spec), 1),
    holds(is_subnormal),
)


def _narrow_accumulator(injector: FaultInjector, upload: Upload) -> Returned:
    """Rounds the sums over each half of K to the output's format before it adds them."""
    half = injector.with_role(Role.LEFT)[0].shape[-1] // 2
    first = injector.real_on(without_inner(injector.specs, upload.host, slice(half, None)))
    second = injector.real_on(
        zeroed(injector.specs, without_inner(injector.specs, upload.host, slice(half)), [Role.ADDEND])
    )
    return injector.real(upload) | {injector.main: first[injector.main] + second[injector.main]}


def _fewer_bits(values: Tensor, spec: TensorSpec) -> Tensor:
    return narrowed(values, 10 if spec.format is FP32 else spec.format.mantissa_bits - 3)


kernel(
    "low-precision",
    "accumulates in 16 bits",
    _narrow_accumulator,
    lambda injector: (
        wide_operands(injector) and injector.format is not FP32 and injector.traits.linear_in_columns
    ),
)
by_role("low-precision", "narrows its operands", OPERANDS, _fewer_bits, wide_operands)
output(
    "low-precision",
    "keeps 2 mantissa bits",
    lambda _, y: narrowed(y, 2),
    lambda injector: injector.is_computed and gives_floats(injector),
)

output("region", "gets the last row wrong", lambda _, y: _nudge(y, -1, slice(None)), several_rows)
output(
    "region",
    "gets the last column wrong",
    lambda _, y: _nudge(y, slice(None), -1),
    lambda injector: injector.rows >= 8,
)
output(
    "region",
    "gets a tile wrong on one rank",
    lambda injector, y: _nudge(y, slice(8), slice(8, 24)) if injector.is_receiver else y,
)
output(
    "region",
    "repeats a row",
    lambda _, y: torch.cat([y[:1], y[:1], y[2:]])[: len(y)],
    lambda injector: several_rows(injector) and not lists_arrivals(injector),
)
output(
    "isolated",
    "gets one element wrong on one rank",
    lambda injector, y: _nudge(y, -1, 5) if injector.is_receiver else y,
)
output(
    "nondeterministic",
    "gets another element wrong each time",
    lambda injector, y: _nudge(y, 0, injector.calls % injector.columns),
)
kernel(
    "isolated",
    "gets one element of its last output wrong",
    lambda injector, upload: injector.edited(upload, lambda y: _nudge(y, -1, -1), [*injector.outputs][-1]),
    lambda injector: injector.traits.applies and [*injector.outputs][-1] != injector.main,
)

FAULTS = [*SEEDED, *ROUTING_FAULTS]
