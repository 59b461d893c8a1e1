"""A list of matmuls, then all-reduce."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Annotated, ClassVar, TypeVar

import numpy as np
from pydantic import Field
from torch import Tensor

from mc2_harness import Example, Operator, register
from mc2_harness.cases.columns import Dtypes, Integer, Integers, OneOf, Ranges, Shapes, Switch
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.extras import Extras
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.saved_form import Argument, SavedForm
from mc2_harness.op_interface.space import Point, Size
from mc2_harness.tensors.formats import FORMATS
from mc2_harness.tensors.specs import Role, TensorSpec
from op_class.common import HALF, no_fp32, require, world_sizes
from op_class.parts.expert_checks import (
    MAX_AXIS,
    bias_dtype,
    bias_limit,
    require_axes,
    require_bias_dtype,
    require_one_dtype,
)
from op_class.parts.expert_layers import expert_layers
from op_class.parts.model_layers import RANKS
from op_class.parts.saved_forms import (
    NULL,
    REDUCE,
    integers,
    with_outer_reference,
)

_T = TypeVar("_T")

_MOST_GROUPS = 64
_SMALL = {"groups": 2, "m": 17, "k": 272, "n": 33}


def _models() -> Iterator[Example]:
    """The experts' down projections, split over the ranks along K."""
    for label, layer, tokens in expert_layers():
        rows = tokens * RANKS * layer.top_k // layer.experts
        sizes = {"groups": min(layer.experts, _MOST_GROUPS), "m": rows, "k": layer.intermediate}
        yield Example(label, {"ranks": RANKS, "dtype": "bf16", "split_item": 3, "n": layer.hidden, **sizes})


@register("aclnnGroupedMatMulAllReduce")
class GroupedMatMulAllReduce(Operator, Extras):
    """Sums x1[i] @ x2[i] + bias[i] over the ranks. The workbook's K and bias range are divided by W."""

    entry = "npu_grouped_mat_mul_all_reduce"
    chips: ClassVar = {"910B": world_sizes(2, 8)}
    # M and N are the first group's.
    sizes: ClassVar = {
        "groups": Size(high=_MOST_GROUPS),
        "m": Size(0),
        "k": Size(divides_by_ranks=True),
        "n": Size(high=MAX_AXIS),
    }
    limits = (
        no_fp32(lambda op: op.tensors("x2")[0]),
        bias_limit(lambda op: (op.tensors("x2")[0], next(iter(op.tensors("bias")), None))),
        Limit(
            f"a rank's K and N are at most {MAX_AXIS}",
            lambda op: all(max(x2.shape) <= MAX_AXIS for x2 in op.tensors("x2")),
        ),
        Limit("x1 has at most 6 axes", lambda op: all(len(shape) <= 6 for shape in op.x1_shape)),
    )
    options: ClassVar = {"dtype": HALF, "split_item": (0, 1, 2, 3), "bias": (False, True)}
    examples = (
        *(Example(f"split_{item}", _SMALL | {"split_item": item, "bias": True}) for item in range(4)),
        *(Example(f"{count}_groups", _SMALL | {"groups": count, "split_item": 3}) for count in (16, 17, 32)),
        Example("empty_group", _SMALL | {"split_item": 3}, {"x1_shape": [[9, 272]], "group_list": [0, 9]}),
        Example("batches", _SMALL, {"x1_shape": [[2, 5, 272], [2, 3, 4, 272]]}),
        Example("k_per_group", _SMALL, {"x1_shape": [[9, 64], [5, 528]], "x2_shape": [[64, 33], [528, 7]]}),
        Example("inf_nan", _SMALL, {"x1_range": [("inf", "nan"), (-1, 1)]}),
    )
    models = tuple(_models())
    illegal = (
        Example("65_groups", _SMALL | {"groups": 65}),
        Example("k_differs", _SMALL, {"x2_shape": [[272, 33], [128, 33]]}),
        Example("dtypes_differ", _SMALL, {"x2_dtype": ["bf16"]}),
        Example("one_bias_short", _SMALL | {"bias": True}, {"bias_shape": [[33]]}),
        Example("no_group_list", _SMALL | {"split_item": 3}, {"group_list": None}),
        Example("idle_group_list", _SMALL, {"group_list": [17, 26]}),
    )

    x1_shape: Shapes = Field(
        description="One [M,K] per group, or a single [M,K] if split_item is 1 or 3. K is the total over "
        "all ranks."
    )
    x1_dtype: Dtypes = Field(description="The first entry applies to every group.")
    x1_range: Ranges = Field(
        description="One (low, high) per group. The last entry also applies to any remaining groups."
    )
    x2_shape: Shapes = Field(
        description="One [K,N] per group. K is the total over all ranks, so each rank has K/W."
    )
    x2_dtype: Dtypes = Field(description="Written like x1_dtype.")
    x2_range: Ranges = Field(description="Written like x1_range.")
    is_bias: Switch = Field(
        False, description="Every rank adds a bias. Its range is bias_range divided by W."
    )
    bias_shape: Shapes = Field((), description="One [N] per group.")
    bias_dtype: Dtypes = Field((), description="fp16 for fp16 inputs, and fp32 for bf16 inputs.")
    bias_range: Ranges = Field((), description="Written like x1_range.")
    split_item: Annotated[Integer, OneOf(0, 1, 2, 3)] = Field(
        0,
        description="With 1 or 3, x1 is one tensor, and group_list splits it. With 2 or 3, the outputs are "
        "joined by rows into one tensor.",
    )
    group_list: Integers = Field((), description="The row at which each group ends, such as [32,96].")

    @property
    def cuts_x1(self) -> bool:
        return self.split_item in (1, 3)

    @property
    def changes_routing(self) -> bool:  # type: ignore[override]
        return self.cuts_x1

    @property
    def group_ends(self) -> Sequence[int]:
        """group_list in this round. The groups trade their sizes, and the largest gives rows to the next."""
        if not (turn := self.routing_round):
            return self.group_list
        sizes = np.roll(np.diff([0, *self.group_list]), turn)
        largest = int(sizes.argmax())
        given = sizes[largest] * turn // 3
        sizes[largest] -= given
        sizes[(largest + 1) % len(sizes)] += given
        return list(accumulate(sizes.tolist()))

    @property
    def stacks_outputs(self) -> bool:
        return self.split_item in (2, 3)

    @property
    def output_names(self) -> list[str]:
        return ["output"] if self.stacks_outputs else [f"output_{i}" for i in range(len(self.x2_shape))]

    def tensors(self, kind: str) -> list[TensorSpec]:
        """One rank's "x1", "x2" or "bias", named as in x1_0."""
        if kind == "bias" and not self.is_bias:
            return []
        shapes, dtypes, ranges = (getattr(self, f"{kind}_{part}") for part in ("shape", "dtype", "range"))
        for part, entries in (("shape", shapes), ("dtype", dtypes), ("range", ranges)):
            require(entries, f"{kind}_{part}", "found no entry, expected one for each group")
        role, k_axis = {"x1": (Role.LEFT, -1), "x2": (Role.RIGHT, 0), "bias": (Role.ADDEND, None)}[kind]
        specs = []
        for index, cell in enumerate(shapes):
            shape, (low, high) = list(cell), ranges[min(index, len(ranges) - 1)]
            if k_axis is None:
                low, high = low / self.ranks, high / self.ranks
            elif shape:
                k = shape[k_axis]
                reason = f"K={k} is global, and does not divide by {self.ranks} ranks"
                require(k % self.ranks == 0, f"{kind}_shape", reason)
                shape[k_axis] = k // self.ranks
            described = f"{kind}_{index}", role, tuple(shape), FORMATS[dtypes[0]], (low, high)
            specs.append(TensorSpec(*described, weight=kind != "x1"))
        return specs

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        for kind in ("x1", "x2", "bias"):
            yield from self.tensors(kind)

    @property
    def group_rows(self) -> list[int]:
        if self.cuts_x1:
            return [stop - start for start, stop in pairwise((0, *self.group_ends))]
        return [prod(shape[:-1]) for shape in self.x1_shape]

    def check(self) -> None:
        x1s, x2s, biases = map(self.tensors, ("x1", "x2", "bias"))
        self._check_grouping()
        for x1 in x1s:
            if self.split_item or len(x1.shape) < 2:
                require_axes(x1, "M,K", "x1_shape")
        for index, x2 in enumerate(x2s):
            require_axes(x2, "K,N", "x2_shape")
            inner, k = self.x1_shape[0 if self.cuts_x1 else index][-1], self.x2_shape[index][0]
            require(inner == k, "x2_shape", f"in group {index + 1}, x1 has K={inner} but x2 has K={k}")
        widths = [[n] for _, n in self.x2_shape]
        if self.stacks_outputs:
            message = f"split_item {self.split_item} stacks the outputs, so every group needs the same N"
            require(widths.count(widths[0]) == len(widths), "x2_shape", message)
        require_one_dtype(x1s[0], column="x1_dtype")
        require_one_dtype(x1s[0], x2s[0], column="x2_dtype")
        if biases:
            require([list(bias.shape) for bias in biases] == widths, "bias_shape", f"expected {widths}")
            require_bias_dtype(x1s[0], biases[0], "bias_dtype")

    def _check_grouping(self) -> None:
        groups, mode = len(self.x2_shape), f"with split_item {self.split_item}"
        wanted = 1 if self.cuts_x1 else groups
        require(
            len(self.x1_shape) == wanted,
            "x1_shape",
            f"found {len(self.x1_shape)} shapes, expected {wanted} {mode}",
        )
        if not self.cuts_x1:
            require(
                not self.group_list, "group_list", f"must be empty {mode}, where each group has its own x1"
            )
            return
        rows, sizes = prod(self.x1_shape[0][:1]), self.group_rows
        require(
            len(sizes) == groups and min(sizes) >= 0 and sum(sizes) == rows,
            "group_list",
            f"expected {groups} running totals that end at the {rows} rows of x1",
        )

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        terms = []
        for index in range(len(self.x2_shape)):
            left = self._cut(x.x1_0, index) if self.cuts_x1 else x[f"x1_{index}"]
            terms.append(ops.add(ops.matmul(left, x[f"x2_{index}"]), x.get(f"bias_{index}")))
        return self._named(
            [ops.all_reduce(term) for term in ([ops.join(terms)] if self.stacks_outputs else terms)]
        )

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        x1s = [x[f"x1_{index}"] for index in range(len(self.x1_shape))]
        x2s = [x[f"x2_{index}"] for index in range(len(self.x2_shape))]
        biases = [x[f"bias_{index}"] for index in range(len(self.bias_shape) if self.is_bias else 0)]
        settings = {"bias": biases, "group_list": list(self.group_ends), "split_item": self.split_item}
        keywords = {name: value for name, value in settings.items() if value}
        return self._named(kernels.npu_grouped_mat_mul_all_reduce(x1s, x2s, group.hcom, **keywords))

    def _cut(self, x1: Value, index: int) -> Value:
        start, stop = (0, *self.group_ends)[index : index + 2]
        return x1.map(lambda rows: rows[start:stop])

    def _named(self, outputs: Sequence[_T]) -> dict[str, _T]:
        names = self.output_names
        if len(outputs) > len(names):
            raise ValueError(f"the kernel returned {len(outputs)} outputs, expected {len(names)}")
        return dict(zip(names, outputs, strict=False))  # the verdict tells of one that is missing

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        """The groups differ in size, so that mixing them up shows."""
        m, k, n, split_item = point["m"], point["k"], point["n"], point["split_item"]
        rows = [-(-m // (1 + index % 3)) for index in range(point["groups"])]
        widths = [n if split_item >= 2 else max(n - index % 3, 1) for index in range(point["groups"])]
        cut, dtype = split_item % 2, point["dtype"]
        return {
            "x1_shape": [[count, k] for count in ([sum(rows)] if cut else rows)],
            "x2_shape": [[k, width] for width in widths],
            "bias_shape": [[width] for width in widths],
            "x1_dtype": [dtype],
            "x2_dtype": [dtype],
            "bias_dtype": [bias_dtype(dtype)],
            **{f"{kind}_range": [(-1, 1)] for kind in ("x1", "x2", "bias")},
            "is_bias": point["bias"],
            "split_item": split_item,
            "group_list": list(accumulate(rows)) if cut else None,
        }

    def point(self) -> Point:
        k, n = self.x2_shape[0]
        sizes = {"groups": len(self.x2_shape), "m": self.group_rows[0], "k": k, "n": n}
        return {**sizes, "dtype": self.x1_dtype[0], "split_item": self.split_item, "bias": self.is_bias}

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        lists = [[spec.name for spec in self.tensors(kind)] for kind in ("x1", "x2", "bias")]
        arguments = [
            *(Argument("tensors", names) if names else NULL for names in lists),
            Argument("integers", self.group_list) if self.group_list else NULL,
            *integers(self.split_item),
            *REDUCE,
            Argument("tensors", self.output_names),
        ]
        golden = {"family": "grouped_matmul_all_reduce", "group_list": self.group_list}
        files = {"output": with_outer_reference("cpu_output", "output")}
        return SavedForm(golden, arguments, files=files, ranges=list(self.x1_range))
