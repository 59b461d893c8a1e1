"""The form in which the ranks send their terms. An operator picks one of these from its cells."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import isfinite

from torch import Tensor

from mc2_harness import Operator
from mc2_harness.golden.lossy import int8_scale
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Value
from mc2_harness.tensors.formats import FP32, Format
from mc2_harness.tensors.probe import DEVIATION
from mc2_harness.tensors.specs import HostInputs, Role, TensorSpec
from op_class.common import require
from op_class.parts.named_tensors import TensorCells, require_dtype
from op_class.parts.quant_formats import FP8

_SCALES = ("commquant_scale1", "commquant_scale2")
# The established tool also saves the two scales under these names.
SCALE_FILES = {f"../../comm_quant_scale_{number}.bin": name for number, name in enumerate(_SCALES, 1)}


class Communication:
    """The terms are sent in the output's dtype."""

    probe_deviation: float = DEVIATION

    @property
    def scales(self) -> list[TensorSpec]:
        return []

    def term_format(self, out: Format) -> Format:
        return out

    def check(self, inputs: Iterable[TensorSpec], out: Format, columns: int) -> None:
        """Raises ColumnError if it cannot serve these inputs and this output."""

    def all_reduce(self, term: Value, x: Inputs[Value], ops: SmallOps, out: Format) -> Value:
        return ops.all_reduce(term)

    def calibrate(self, term: Value, ops: SmallOps) -> HostInputs:
        return {}

    def keywords(self, x: Inputs[Tensor]) -> dict[str, object]:
        return {}


@dataclass(frozen=True)
class Int8Communication(Communication):
    """The terms, and then their sum, are sent as int8 with one scale for each column."""

    term_scale: TensorCells
    sum_scale: TensorCells

    @classmethod
    def of(cls, row: Operator) -> "Int8Communication":
        cells = dict(row)
        return cls(*(TensorCells(name, cells[f"{name}_shape"], cells[f"{name}_dtype"]) for name in _SCALES))

    @property
    def scales(self) -> list[TensorSpec]:
        return [cells.spec(Role.CALIBRATED) for cells in (self.term_scale, self.sum_scale)]

    def check(self, inputs: Iterable[TensorSpec], out: Format, columns: int) -> None:
        for cells, scale in zip((self.term_scale, self.sum_scale), self.scales, strict=True):
            cells.require_shape((columns,), (1, columns))
            require_dtype(scale, [out.name], hint=", the output's dtype")
        _require_finite(inputs)

    def all_reduce(self, term: Value, x: Inputs[Value], ops: SmallOps, out: Format) -> Value:
        return ops.int8_all_reduce(term, x[self.term_scale.name], x[self.sum_scale.name])

    def calibrate(self, term: Value, ops: SmallOps) -> HostInputs:
        first, second = self.scales
        term = term.map(lambda tensor: tensor.flatten(0, -2))
        peak_rows = term.data.abs().argmax(0, keepdim=True)
        peaks = ops.all_gather(term.map(lambda tensor: tensor.gather(0, peak_rows)))
        steps = int8_scale(peaks.data.abs().amax(0), first.format)
        # Each term is off by up to half a step when it is summed.
        reach = ops.all_reduce(term).data.abs().amax(0) + steps.double() * ops.group.size / 2
        return {
            first.name: steps.view(first.shape),
            second.name: int8_scale(reach, second.format).view(second.shape),
        }

    def keywords(self, x: Inputs[Tensor]) -> dict[str, object]:
        return {"comm_quant_scale_1": x[self.term_scale.name], "comm_quant_scale_2": x[self.sum_scale.name]}


@dataclass(frozen=True)
class Fp8Communication(Communication):
    """The terms are sent in x1's fp8 type, with one scale for each tile."""

    x1: TensorSpec

    # fp8 rounds a sum of this size by much less than 1, which is what a lost k changes.
    probe_deviation = 2

    def term_format(self, out: Format) -> Format:
        return FP32

    def check(self, inputs: Iterable[TensorSpec], out: Format, columns: int) -> None:
        require_dtype(self.x1, FP8, "input_tensor_dtype", " with per_tile")
        _require_finite(inputs)

    def all_reduce(self, term: Value, x: Inputs[Value], ops: SmallOps, out: Format) -> Value:
        return ops.fp8_all_reduce(term, self.x1.format, out)

    def keywords(self, x: Inputs[Tensor]) -> dict[str, object]:
        return {"comm_quant_mode": 1}


def _require_finite(inputs: Iterable[TensorSpec]) -> None:
    for spec in inputs:
        message = f"the range of {spec.name} has nan or inf, which 8-bit communication cannot carry"
        require(all(map(isfinite, spec.range)), None, message)
