"""Calls the kernel in the way that shows the most, and keeps what each call took and gave."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

from torch import Tensor

from mc2_harness.devices.device import NAN_BYTE, POISON_BYTE
from mc2_harness.golden.values import Outputs
from mc2_harness.golden.views import EVERYTHING, View
from mc2_harness.tensors.probe import GENTLE_DEVIATION, Recipe
from mc2_harness.tensors.specs import HostInputs
from mc2_harness.verdict.rank_case import RankCase
from mc2_harness.verdict.uploads import FINITE_GUARD, Upload, same_bytes

# Past this many output elements, a sample of the truth and a screen cost less than the whole.
SCREENED_OUTPUT = 1 << 13
# Above either limit, the full float64 reference is too slow, even after a failure.
LARGE_OUTPUT = 1 << 18
LARGE_PRODUCT = 1 << 28
# Larger inputs leave the host while the kernel runs.
_KEPT_INPUT_BYTES = 64 << 20
# Far from the numbers of the other calls, which give their seeds.
_GENTLE_CALL = 1 << 29


class Method(Enum):
    FULL = auto()
    SAMPLED_FIRST = auto()  # and in full if that leaves a doubt
    SAMPLED = auto()


@dataclass
class Call:
    """One call of the fused kernel on this rank. Everything is on the host."""

    is_probe: bool
    inputs: HostInputs
    outputs: dict[str, Tensor]
    damage: list[str] = field(default_factory=list)
    """What the kernel changed that it must not."""
    aliased: list[str] = field(default_factory=list)
    """Outputs that lie in the same memory as a later call's."""
    cascade: Outputs | None = None
    malformations: list[str] = field(default_factory=list)
    overwritten: list[str] = field(default_factory=list)
    """Earlier outputs that the caller still holds, and whose memory was used again."""
    on_device: dict[str, Tensor] = field(default_factory=dict)
    """The outputs as the kernel returned them."""
    in_nan_memory: bool = False
    """Whether the guards and the free memory read as NaN."""
    repeats: "Call | None" = None
    """The call whose inputs this one got again, refilled into tensors that had held others."""
    view: View = EVERYTHING
    """The columns whose truth the verdict computed."""
    routing_round: int = 0


def is_large(case: RankCase) -> bool:
    _, outputs, multiplications = case.traits.workload
    return case.traits.linear_in_columns and (outputs > LARGE_OUTPUT or multiplications > LARGE_PRODUCT)


def method_for(case: RankCase) -> Method:
    if is_large(case):
        return Method.SAMPLED
    screens = case.traits.linear_in_columns and case.traits.workload.output_elements > SCREENED_OUTPUT
    return Method.SAMPLED_FIRST if screens else Method.FULL


def run_cascade(case: RankCase, upload: Upload, with_magnitude: bool = False) -> Outputs:
    with case.on_device("cascade"):
        outputs = case.cascade(upload, with_magnitude)
    # An output may be a view of an input, which is refilled later.
    return {
        name: value.map(lambda tensor: tensor.to("cpu", copy=upload.holds(tensor)))
        for name, value in outputs.items()
    }


def call_for_verdict(case: RankCase, method: Method) -> list[Call]:
    """The case's data in NaN memory, the exact probe, and the case's data again in the probe's tensors."""
    uploads = []
    for routed, draw, guard in _draws(case):
        uploads.append(routed.upload(draw(), guard))
        if method is Method.SAMPLED and case.traits.workload.input_bytes > _KEPT_INPUT_BYTES:
            uploads[-1].forget_host(draw)
    cascade = run_cascade(case, uploads[0], with_magnitude=method is not Method.FULL)
    forms = _forms(case, uploads, cascade)
    with case.on_device("fused"):
        returned = [_launch(case, upload, forms) for upload in uploads]
        case.refill(uploads[0], uploads[-1])
        returned.append(_launch(case, uploads[0], forms))
    random, *probes, again = calls = _read(case, returned, forms)
    if _same_outputs(again, random):
        again.outputs = random.outputs
    random.overwritten = [
        f"{name} of an earlier call"
        for name in random.aliased
        if not _same_outputs(random, probes[0], [name])
    ] + case.rank.earlier_outputs.changed()
    if method is Method.SAMPLED:  # they are too large to hold
        returned.clear()
        for call in calls:
            call.on_device = {}
    for call, upload in zip((random, *probes), uploads, strict=True):
        _add_inputs(call, upload)
        upload.release()  # before the next one's inputs are read back
    for call in (random, again):
        call.is_probe, call.cascade, call.inputs, call.in_nan_memory = False, cascade, random.inputs, True
    again.repeats = random
    return calls


def call_in_a_row(
    case: RankCase, uploads: Sequence[Upload], like: Outputs, before_each: Callable[[], None] = lambda: None
) -> list[Call]:
    """Reads nothing until the last call has returned. `like` has the outputs of the case's own round."""
    forms = _forms(case, uploads, like)
    with case.on_device("fused"):
        returned = [_launch(case, upload, forms, before_each) for upload in uploads]
    calls = _read(case, returned, forms)
    for call, upload in zip(calls, uploads, strict=True):
        _add_inputs(call, upload)
    return calls


def adds_something(case: RankCase, call: Call) -> bool:
    """A repeat that gave the same bytes on every rank does not."""
    return not call.repeats or case.group.anyone(
        call.outputs is not call.repeats.outputs or bool(call.malformations)
    )


def _draws(case: RankCase) -> Iterator[tuple[RankCase, Callable[[], HostInputs], int]]:
    """Each call takes the next round. The last one has the shapes of the first, whose inputs refill it."""
    second, third = case.in_round(1), case.in_round(2)
    yield case, case.random_inputs, NAN_BYTE
    yield second, second.probe_inputs, FINITE_GUARD
    if case.traits.applies or case.traits.chains_products:
        gentle = Recipe(GENTLE_DEVIATION, demands_precision=False, has_sparse_weights=True)
        yield third, partial(third.probe_inputs, _GENTLE_CALL, gentle), FINITE_GUARD
    elif third is not case:
        yield third, partial(third.probe_inputs, _GENTLE_CALL), FINITE_GUARD
    if not third.has_shapes_of(case):
        yield case, partial(case.probe_inputs, _GENTLE_CALL + 1), FINITE_GUARD


def _forms(case: RankCase, uploads: Sequence[Upload], like: Outputs) -> dict[int, Outputs]:
    """For each round: the names of the outputs, their sizes and their defined rows."""
    forms = {case.operator.routing_round: like}
    for upload in uploads:
        if (number := upload.routing_round) not in forms:
            with case.on_device("cascade"):
                outputs = case.in_round(number).cascade(upload)
            forms[number] = {
                name: each.map(lambda tensor: tensor.to("meta")) for name, each in outputs.items()
            }
    return forms


def _launch(
    case: RankCase, upload: Upload, forms: Mapping[int, Outputs], before: Callable[[], None] = lambda: None
) -> Call:
    case, like = case.in_round(upload.routing_round), forms[upload.routing_round]
    sizes = [value.data.nbytes for value in like.values()]
    with case.device.poisoned(sizes, NAN_BYTE if upload.guard == NAN_BYTE else POISON_BYTE):
        case.arguments(upload)  # preparing may hold a barrier, which would absorb a delay
        before()
        outputs, malformations = case.compared_outputs(case.fused(upload), like)
    outputs = {name: tensor.clone() if upload.holds(tensor) else tensor for name, tensor in outputs.items()}
    return Call(
        True, {}, {}, malformations=malformations, on_device=outputs, routing_round=upload.routing_round
    )


def _read(case: RankCase, launched: Sequence[Call], forms: Mapping[int, Outputs]) -> list[Call]:
    for index, call in enumerate(launched):
        like = forms[call.routing_round]
        call.outputs = {
            name: case.defined_rows(each.cpu(), like[name]) for name, each in call.on_device.items()
        }
        call.outputs |= _in_order(case.in_round(call.routing_round), call.outputs, like)
        call.aliased = _overlapping(call.on_device, [later.on_device for later in launched[index + 1 :]])
    return list(launched)


def _in_order(case: RankCase, outputs: Mapping[str, Tensor], like: Outputs) -> dict[str, Tensor]:
    """Where a kernel may order the rows of an expert freely. Outputs of the wrong length stay as they are."""
    pairs = case.operator.pairs(case.group.rank)
    if not pairs or not pairs.sorted_by:
        return {}
    rows = (len(pairs.arrivals or ()),)
    return pairs.in_order(
        {name: each for name, each in outputs.items() if like[name].part and each.shape[:1] == rows}
    )


def _add_inputs(call: Call, upload: Upload) -> None:
    call.inputs, call.damage = upload.host, list(upload.damage())


def _same_outputs(first: Call, second: Call, names: Sequence[str] = ()) -> bool:
    pairs = (
        (first.outputs.get(name), second.outputs.get(name))
        for name in names or first.outputs | second.outputs
    )
    return all(
        a is not None and b is not None and (a.shape, a.dtype) == (b.shape, b.dtype) and same_bytes(a, b)
        for a, b in pairs
    )


def _overlapping(outputs: Mapping[str, Tensor], later: Sequence[Mapping[str, Tensor]]) -> list[str]:
    addresses = {tensor.data_ptr() for call in later for tensor in call.values() if tensor.numel()}
    return [name for name, tensor in outputs.items() if tensor.data_ptr() in addresses]
