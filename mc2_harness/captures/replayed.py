"""Gives a case its saved tensors, on one rank."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mc2_harness.captures.arguments import GROUP_ARGUMENTS, TP_ARGUMENT, by_name, is_transposed
from mc2_harness.captures.folder import SavedCall, SavedTensor, read_rank, read_tensor, read_tensors
from mc2_harness.cases.case import SavedInputs
from mc2_harness.devices.kernels import Kernels
from mc2_harness.errors import InputError
from mc2_harness.golden.values import Inputs
from mc2_harness.op_interface.call_readers import reader_of_entry
from mc2_harness.op_interface.extras import entries_of
from mc2_harness.op_interface.operator import Operator
from mc2_harness.tensors.specs import HostInputs, Role
from mc2_harness.verdict.rank_case import RankCase
from mc2_harness.verdict.uploads import same_bytes


def rerouted(operator: Operator, saved: SavedInputs) -> Operator:
    """The case with the routing of a captured call, if it has one."""
    calls = [_call(saved, rank) for rank in range(len(saved.calls))]
    if not calls or not (reader := reader_of_entry(calls[0][1].kernel)) or not reader.routing:
        return operator
    by_rank = [
        {name: call.settings.get(name) for name in reader.routing}
        | {
            name: read_tensor(folder, call.tensors[name]).numpy()
            for name in reader.routing
            if name in call.tensors
        }
        for folder, call in calls
    ]
    return reader.rerouted(operator, by_rank)


def use_saved_inputs(case: RankCase, saved: SavedInputs) -> None:
    rank = case.group.first + case.group.rank
    if saved.calls:
        case.saved_inputs = _captured_inputs(case, *_call(saved, rank))
        return
    inputs = read_tensors(Path(saved.paths[rank]))
    found = {name: (tuple(each.shape), each.dtype) for name, each in inputs.items()}
    if found != {name: (spec.shape, spec.format.host) for name, spec in case.specs.items()}:
        raise InputError(
            f"{saved.paths[rank]} does not hold the inputs that {case.operator.name} now declares"
        )
    case.saved_inputs = {name: inputs[name] for name in case.specs}


def _call(saved: SavedInputs, rank: int) -> tuple[Path, SavedCall]:
    folder = Path(saved.paths[rank])
    return folder, read_rank(folder)[1][saved.calls[rank]]


def _captured_inputs(case: RankCase, folder: Path, call: SavedCall) -> HostInputs:
    """The operator shows which view of which input is each argument, and the saved one is copied into it."""
    drawn = case.random_inputs(calibrated=False)
    stored = {name: spec.store(drawn[name]).clone() for name, spec in case.specs.items()}
    opaque: list[Tensor] = []
    kernel, tensors, settings = _call_of(case, stored, opaque)
    if kernel != call.kernel:
        raise InputError(
            f"this call of {call.kernel} cannot be replayed: {case.operator.name} calls {kernel}"
        )
    names = {_address(tensor): name for name, tensor in stored.items()}
    for argument, view in tensors.items():
        is_routing = _address(view) in names and case.specs[names[_address(view)]].role is Role.INDEX
        if not view.numel() or is_routing or any(view is each for each in opaque):
            continue
        saved = read_tensor(folder, call.tensors[argument]) if argument in call.tensors else torch.empty(0)
        if _address(view) not in names or (saved.numel(), saved.element_size()) != (
            view.numel(),
            view.element_size(),
        ):
            raise InputError(
                f"{argument} cannot be replayed: {folder.name} has it as {list(saved.shape)}, "
                f"and the first rank's call needs {list(view.shape)}"
            )
        view.view(saved.dtype).copy_(saved.view(view.shape))
        _keep_layout(case, names[_address(view)], argument, view, call.tensors[argument])
    for name, value in call.settings.items():
        if name not in (*GROUP_ARGUMENTS, TP_ARGUMENT) and settings.get(name) != value:
            case.notes.append(f"the model gave {name}={value!r}, and the replay gives {settings.get(name)!r}")
    inputs = {name: spec.load(stored[name]).contiguous() for name, spec in case.specs.items()}
    for name in (
        name for name, spec in case.specs.items() if not same_bytes(spec.store(inputs[name]), stored[name])
    ):
        case.notes.append(f"{name} has the captured values, but some of their bits differ")
    return inputs


def _keep_layout(case: RankCase, name: str, argument: str, view: Tensor, saved: SavedTensor) -> None:
    """A model may pass a slice of a wider tensor, which a kernel can misread."""
    if saved.strides in ((), view.stride()) and is_transposed(view) == saved.transposed:
        return
    axes = sorted((step, size) for step, size in zip(saved.strides, saved.shape, strict=False) if size > 1)
    is_apart = all(step * size <= outer for (step, size), (outer, _) in pairwise([(1, 1), *axes]))
    if saved.strides and is_apart and saved.shape == view.shape == case.specs[name].shape:
        case.strides[name] = saved.strides
    else:
        case.notes.append(f"{argument} has the captured values, but another layout in memory")


class _Called(Exception):
    """Stops an operator at a kernel."""


def _call_of(
    case: RankCase, stored: Mapping[str, Tensor], opaque: list[Tensor]
) -> tuple[str, dict[str, Tensor], dict[str, Any]]:
    """Earlier MC2 kernels run, as dispatch does before combine. `opaque` gets their outputs."""

    def on_device(argument: Any) -> Any:
        return argument.to(case.device.torch_device) if isinstance(argument, Tensor) else argument

    def stop(kernel: str, /, *args: Sequence[Any], **keywords: Any) -> Any:
        if kernel in entries_of([type(case.operator)]) or not reader_of_entry(kernel):
            raise _Called(kernel, *by_name(kernel, args, keywords))
        outputs = case.find_kernel(kernel)(
            *map(on_device, args), **{name: on_device(each) for name, each in keywords.items()}
        )
        opaque.extend(outputs)
        return outputs

    views = {name: spec.view(stored[name]) for name, spec in case.specs.items()}
    kernels, group = Kernels(lambda name: partial(stop, name), case.device.chip), case.rank.kernel_group
    try:
        case.operator.fused(
            Inputs(views, case.operator.prepare(Inputs(views), kernels, group)), kernels, group
        )
    except _Called as called:
        kernel, tensors, settings = called.args
        return kernel, {name: _original(tensor, views) for name, tensor in tensors.items()}, settings
    raise InputError(f"{case.operator.name} calls no kernel")


def _original(passed: Tensor, views: Mapping[str, Tensor]) -> Tensor:
    """An operator may pass a copy of an input, to give it another layout."""
    if any(_address(view) == _address(passed) for view in views.values()):
        return passed
    equal = [view for view in views.values() if view.shape == passed.shape and same_bytes(view, passed)]
    return equal[0] if len(equal) == 1 else passed


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
