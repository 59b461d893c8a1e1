"""Calls the kernel in the way that shows the most, and keeps what each call took and gave."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from torch import Tensor

from mc2_harness.golden.values import Outputs
from mc2_harness.tensors.specs import HostInputs
from mc2_harness.verdict.rank_case import RankCase
from mc2_harness.verdict.uploads import Upload

# Past this many output elements, a sample of the truth and a screen cost less than the whole.
SCREENED_OUTPUT = 1 << 13
# Past either, the whole truth is too dear even after a failure.
LARGE_OUTPUT = 1 << 18
LARGE_PRODUCT = 1 << 28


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


def is_large(case: RankCase) -> bool:
    _, outputs, multiplications = case.operator.workload()
    return case.operator.linear_in_columns and (outputs > LARGE_OUTPUT or multiplications > LARGE_PRODUCT)


def method_for(case: RankCase) -> Method:
    if is_large(case):
        return Method.SAMPLED
    screens = case.operator.linear_in_columns and case.operator.workload()[1] > SCREENED_OUTPUT
    return Method.SAMPLED_FIRST if screens else Method.FULL


def run_cascade(case: RankCase, upload: Upload, with_magnitude: bool = False) -> Outputs:
    with case.on_device("cascade"):
        outputs = case.cascade(upload, with_magnitude)
    return {name: value.map(Tensor.cpu) for name, value in outputs.items()}


def call_twice(case: RankCase, method: Method) -> list[Call]:
    """The workbook's data and then the exact probe, back to back."""
    uploads = []
    for draw in (case.random_inputs, case.probe_inputs):
        uploads.append(case.upload(draw()))
        if method is Method.SAMPLED:
            uploads[-1].forget_host(draw)
    cascade = run_cascade(case, uploads[0], with_magnitude=method is not Method.FULL)
    random, probe = call_in_a_row(case, uploads, cascade, release=True)
    random.is_probe, random.cascade = False, cascade
    return [random, probe]


def call_in_a_row(
    case: RankCase,
    uploads: Sequence[Upload],
    like: Outputs,
    before_each: Callable[[], None] = lambda: None,
    release: bool = False,
) -> list[Call]:
    """Reads nothing until the last call has returned. `like` names the outputs, and gives their sizes."""
    sizes = [value.data.nbytes for value in like.values()] * len(uploads)
    returned = []
    with case.device.poisoned(sizes), case.on_device("fused"):
        for upload in uploads:
            case.arguments(upload)  # preparing may hold a barrier, which would absorb a delay
            before_each()
            outputs = case.fused(upload)
            returned.append({name: outputs[name] for name in like if isinstance(outputs.get(name), Tensor)})
    calls = []
    for index, upload in enumerate(uploads):
        on_host = {name: tensor.detach().cpu() for name, tensor in returned[index].items()}
        aliased = _overlapping(returned[index], returned[index + 1 :])
        calls.append(Call(True, upload.host, on_host, list(upload.damage()), aliased))
        if release:  # before the next one's inputs are drawn again
            upload.release()
    return calls


def _overlapping(outputs: Mapping[str, Tensor], later: Sequence[Mapping[str, Tensor]]) -> list[str]:
    addresses = {tensor.data_ptr() for call in later for tensor in call.values() if tensor.numel()}
    return [name for name, tensor in outputs.items() if tensor.data_ptr() in addresses]
