"""Each operator's established file names, its C++ golden, and the arguments of its C symbol."""

from typing import Any

from mc2_harness.op_interface.saved_form import Argument, OutputFiles, SavedForm, describes

_NULL = Argument("null")
_WORLD = Argument("group", "world")


def _tensors(names: str) -> list[Argument]:
    return [Argument("tensor", name) for name in names.split()]


def _integers(*values: int) -> list[Argument]:
    return [Argument("integer", value) for value in values]


# commTurn and streamMode have one legal value each, and so have reduceOp and gatherIndex.
_REDUCE = [_WORLD, Argument("text", "sum"), *_integers(0, 1)]
_GATHER = [_WORLD, *_integers(0, 0, 1)]


def _listed(op: Any, golden: dict[str, object], arguments: list[Argument], **more: Any) -> SavedForm:
    """Of an operator with the list layout."""
    sizes = (str(size) for shape in op.input_tensor_shape for size in shape)
    bin_name = f"{'_'.join(op.input_tensor_dtype)}-{'_'.join(sizes)}"
    return SavedForm(golden, arguments, bin_name=bin_name, ranges=list(op.input_tensor_range), **more)


@describes("aclnnMatmulAllReduce")
def _all_reduce(op: Any, rank: int, chip: str | None) -> SavedForm:
    return _listed(op, {"family": "all_reduce"}, [*_tensors("x1 x2 bias"), *_REDUCE, *_tensors("output")])


@describes("aclnnMatmulReduceScatter")
def _reduce_scatter(op: Any, rank: int, chip: str | None) -> SavedForm:
    return _listed(op, {"family": "reduce_scatter"}, [*_tensors("x1 x2 bias"), *_REDUCE, *_tensors("output")])


@describes("aclnnAllGatherMatmul")
def _all_gather(op: Any, rank: int, chip: str | None) -> SavedForm:
    gathered = Argument("tensor", "gather_out") if op.gather_output else Argument("empty", op.x1.format.name)
    arguments = [*_tensors("x1 x2 bias"), *_GATHER, *_tensors("output"), gathered]
    files = {"gather_out": OutputFiles.called("gather_output")._replace(program="gatherout_npu.bin")}
    return _listed(op, {"family": "all_gather_matmul"}, arguments, files=files)
