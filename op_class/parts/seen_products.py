"""What the families' modules `seen` share: the cells of a product and its scales, and ATK's switches."""

from math import ceil, prod

from mc2_harness.op_interface.seen_calls import NoRow, SeenCall, SeenTensor, plain_dtype
from mc2_harness.tensors.specs import swapped
from op_class.common import PLAIN
from op_class.parts.named_tensors import named_cells
from op_class.parts.quant_formats import BYTE_FLOATS, operand_range, weight_scale_range
from op_class.parts.scaling import MxScaling, PerBlockScaling, pack_sizes

Cells = dict[str, object]

# The digits of ATK's test_options, from the least significant. For those called no_*, 1 turns it off.
_TEST_OPTIONS = {
    "deterministic": 2,
    "layout": 6,
    "packed_scale": 2,
    **dict.fromkeys(("no_shared_matmul", "no_matmul_output", "no_communication_output", "no_smoothing"), 2),
    **dict.fromkeys(("no_comm_quant", "no_antiquant_offset", "no_x1_scale", "no_x3", "no_bias"), 2),
    "output_dtype": 3,
    **dict.fromkeys(("transposed", "nz", "int4_x2", "int4_x1"), 2),
}
_TURNED_OFF = {
    "no_comm_quant": ("comm_quant_scale_1", "comm_quant_scale_2"),
    "no_antiquant_offset": ("antiquant_offset",),
    "no_x1_scale": ("x1_scale", "pertoken_scale"),
    "no_x3": ("x3",),
    "no_bias": ("bias",),
}


def apply_test_options(call: SeenCall) -> dict[str, int]:
    """Removes the tensors that the number turns off, and returns its digits."""
    number, digits = int(call.setting("test_options", 0)), {}
    for name, radix in _TEST_OPTIONS.items():
        number, digits[name] = divmod(number, radix)
    for option, tensors in _TURNED_OFF.items():
        for tensor in tensors if digits[option] else ():
            call.put(tensor, None)
    if digits["output_dtype"]:
        call.settle(y_dtype=("fp16", "bf16")[digits["output_dtype"] - 1])
    if digits["nz"]:
        call.settle(is_format_nz=True)
    for name in ("deterministic", "layout", "packed_scale", "transposed", "int4_x2", "int4_x1"):
        if digits[name]:
            call.note(f"dropped {name}={digits[name]} of test_options")
    return digits


def weight(
    call: SeenCall, name: str, k: int, axes: int = 2, flag: bool | None = None
) -> tuple[SeenTensor, bool]:
    """The weight in its stored shape, and whether that is [N,K]. `flag` is a setting that says so."""
    tensor = call.need(name, axes)
    if flag is not None:
        return tensor, bool(flag)
    if tensor.transposed is not None:
        return tensor._replace(
            shape=swapped(tensor.shape)
        ) if tensor.transposed else tensor, tensor.transposed
    rows, columns = tensor.shape[-2:]
    if tensor.nz:
        # The layout pads both axes to whole tiles.
        is_transposed = abs(columns - k) < abs(rows - k)
        shape = (rows, k) if is_transposed else (k, columns)
        tensor = tensor._replace(shape=(*tensor.shape[:-2], *shape))
        rows, columns = shape
    if k not in (rows, columns):
        raise NoRow(f"{name} is {list(tensor.shape)}, and neither of its axes is K={k}")
    if rows == columns:
        call.note(f"assumed that the square {name} is not transposed")
    return tensor, rows != k


def unpacked(operand: SeenTensor) -> SeenTensor:
    """Some entries take eight int4 values as one int32."""
    if operand.dtype != "int32":
        return operand
    rows, columns = operand.shape
    return operand._replace(
        shape=(8 * rows, columns) if operand.transposed else (rows, 8 * columns), dtype="int4"
    )


def usual_range(tensor: SeenTensor) -> tuple[float, float]:
    """Of an operand or a bias."""
    if tensor.range:
        return tensor.range
    return (
        (-1, 1)
        if tensor.dtype in PLAIN
        else (-30000, 30000)
        if tensor.dtype == "int32"
        else operand_range(tensor.dtype)
    )


def listed_cells(*tensors: SeenTensor | None) -> Cells:
    return {
        "input_tensor_shape": [list(each.shape) if each else [] for each in tensors],
        "input_tensor_dtype": [each.dtype if each else None for each in tensors],
        "input_tensor_range": [usual_range(each) if each else [] for each in tensors],
    }


def tensor_cells(name: str, tensor: SeenTensor | None, usual: tuple[float, float]) -> Cells:
    return named_cells(name, tensor.shape, tensor.dtype, tensor.range or usual) if tensor else {}


class SeenProduct:
    """x1 @ x2, where `parts` of x1 lie side by side."""

    def __init__(self, call: SeenCall, parts: int = 1) -> None:
        for name, only in (("reduce_op", "sum"), ("gather_index", 0)):
            if (value := call.setting(name, only)) != only:
                raise NoRow(f"it has {name}={value!r}, and the cases have only {only!r}")
        self.call, self.x1 = call, call.need("x1", 2, 3)
        self.k, self.rows = self.x1.shape[-1] * parts, prod(self.x1.shape[:-1])
        call.put("x2", unpacked(call.need("x2", 2)))
        self.x2, self.is_transposed = weight(call, "x2", self.k, flag=call.setting("transpose_x2"))
        self.n = self.x2.shape[0 if self.is_transposed else 1]
        self.is_nz = self.x2.nz or bool(call.setting("is_format_nz"))

    def cells(self, takes_bias: bool = True, takes_nz: bool = False) -> Cells:
        if not takes_bias:
            self.call.drop("bias", "the operator is tested without one")
        if self.is_nz and not takes_nz:
            self.call.note("dropped the NZ layout of x2")
        bias = self.call.get("bias") if takes_bias else None
        cells = listed_cells(*filter(None, (self.x1, self.x2, bias))) | {"is_trans_b": self.is_transposed}
        return (
            cells
            | ({"is_bias": bool(bias)} if takes_bias else {})
            | ({"is_nz": self.is_nz} if takes_nz else {})
        )

    def output_dtype(self, usual: str) -> str:
        if output := self.call.outputs.get("y"):
            return output.dtype
        if named := self.call.setting("y_dtype") or self.call.setting("output_dtype"):
            return plain_dtype(named)
        if self.x1.dtype not in PLAIN:
            self.call.note(f"assumed an output of {usual}")
        return usual

    def stored(self, scale: SeenTensor | None) -> SeenTensor | None:
        """A scale of x2's blocks, whose cell has its axes as x2 is stored."""
        if scale is None or not self.is_transposed:
            return scale
        if scale.dtype == MxScaling.scale_dtype:
            return scale._replace(shape=(self.n, prod(scale.shape) // max(2 * self.n, 1), 2))
        is_logical = scale.transposed is not None or scale.shape == (1, self.n)
        return scale._replace(shape=swapped(scale.shape)) if is_logical else scale

    def scale_cells(
        self, names: tuple[str, str], first: SeenTensor | None, second: SeenTensor | None
    ) -> Cells:
        """Of the scales of x1 and x2, in columns with these names."""
        blocking, cells = self.blocking(first), Cells()
        if first and blocking == "per_block":
            _, width, depth = PerBlockScaling.usual_block
            rows = self.x1.shape[-2]
            usual = 1 if first.shape[-2] != ceil(rows / width) else width, width, depth
            cells["group_size"] = pack_sizes(tuple(self.call.setting("group_sizes") or usual))
        second = self.stored(second) if blocking else second
        cells |= tensor_cells(names[0], first, (0.5, 2))
        return cells | tensor_cells(names[1], second, weight_scale_range(self.x1.dtype))

    def blocking(self, x1_scale: SeenTensor | None) -> str | None:
        if x1_scale and x1_scale.dtype == MxScaling.scale_dtype:
            return "mx"
        return "per_block" if x1_scale and self.x1.dtype in BYTE_FLOATS and len(x1_scale.shape) > 1 else None


def transposed_unless_k(call: SeenCall) -> None:
    """ATK's executors take x2 as [N,K] if its first axis is not K."""
    call.settle(transpose_x2=call.need("x2", 2).shape[0] != call.need("x1", 2, 3).shape[-1])


def rows_ratio(more: SeenTensor | None, fewer: SeenTensor | None) -> float | None:
    """The number of ranks that a collective's rows show."""
    if not (more and fewer and more.shape and fewer.shape and prod(fewer.shape[:-1])):
        return None
    return prod(more.shape[:-1]) / prod(fewer.shape[:-1])
