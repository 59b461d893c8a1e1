"""The parts that operators build their `saved_form` from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mc2_harness.op_interface.saved_form import Argument, OutputFiles, SavedForm
from op_class.common import MC2_OP


def tensors(*names: str) -> list[Argument]:
    return [Argument("tensor", name) for name in names]


def integers(*values: int) -> list[Argument]:
    return [Argument("integer", value) for value in values]


NULL = Argument("null")
OUTPUT = Argument("tensor", "output")
_WORLD = Argument("group", "world")
# commTurn and streamMode have one legal value each, and so have reduceOp and gatherIndex.
REDUCE = [_WORLD, Argument("text", "sum"), *integers(0, 1)]
GATHER = [_WORLD, *integers(0, 0, 1)]


def listed_form(
    op: MC2_OP, golden: dict[str, object], arguments: Sequence[Argument] = (), **more: Any
) -> SavedForm:
    """The form of an operator whose inputs are listed in the three input_tensor cells."""
    sizes = (str(size) for shape in op.input_tensor_shape for size in shape)
    bin_name = f"{'_'.join(op.input_tensor_dtype)}-{'_'.join(sizes)}"
    form = SavedForm(golden, arguments, bin_name=bin_name, ranges=list(op.input_tensor_range), **more)
    if arguments and any(spec.nz for spec in op.inputs(0)):
        return replace(form, arguments=(), no_call="it cannot convert a weight to the NZ format")
    return form


def with_outer_reference(reference: str, stem: str) -> OutputFiles:
    """Some established references are saved next to the input and output folders."""
    return OutputFiles.called(stem)._replace(reference=f"../../{{bin_name}}_{reference}_{{rank}}.bin")
