"""What the two all-to-all-v operators share: their columns, the shared expert, and each rank's route."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field
from torch import Tensor

from mc2_harness import ColumnError, Example
from mc2_harness.cases.columns import Dtypes, Integers, OneOf, Shapes, Switch, Word
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.placement import layout_of
from mc2_harness.op_interface.saved_form import Argument, OutputFiles, SavedForm
from mc2_harness.op_interface.space import Point, Size
from mc2_harness.tensors.specs import Role, TensorSpec
from op_class.all_to_all_v.routing import ROUTINGS, Counts, Route, dealt_again
from op_class.common import HALF, MB, MC2_OP, ONLY_950DT, no_fp32, require
from op_class.parts.expert_checks import MAX_AXIS, require_axes, require_one_dtype
from op_class.parts.saved_forms import (
    NULL,
    integers,
    listed_form,
)

MOST_EXPERTS = 256
TOP_K = 4
# Far past CANN's limits. Routing more would exhaust memory before any rank starts.
_ROUTABLE_ROWS, _ROUTABLE_EXPERTS = 2**31, 2**12
SMALL = {"m": 512, "e": 2, "k": 65, "n": 33, "k2": 48, "n2": 17}


class RoutedMatmul(MC2_OP):
    """Each rank holds some tokens and hosts some experts. Every EP group runs by itself."""

    uses_groups = True
    changes_routing = True
    established_rule = "A-fp32"
    sizes: ClassVar = {
        "m": Size(high=52428799),
        "e": Size(high=32),
        "k": Size(high=MAX_AXIS),
        "n": Size(high=MAX_AXIS),
        "k2": Size(high=12288),
        "n2": Size(high=MAX_AXIS),
    }
    limits: ClassVar[Sequence[Limit]] = (
        no_fp32(lambda op: op.gmm_x),
        Limit(
            f"an EP group has at most {MOST_EXPERTS} experts",
            lambda op: len(op.route(0).held) <= MOST_EXPERTS,
        ),
        Limit(
            "every rank sends or receives a row",
            lambda op: all(any(each.held + each.hosted) for each in op.routes),
        ),
        Limit(
            "top-k (a rank's routed rows divided by the rows of mm_x) is 2 to 8",
            lambda op: all(2 * batch <= tokens <= 8 * batch for tokens, batch in op.tokens_and_batches),
        ),
        Limit(
            "each rank sends each rank 2 to 100 MB",
            lambda op: all(_suit_old_links(op, each.held_by_peer) for each in op.routes),
            ["910C"],
            before="9.0",
        ),
        ONLY_950DT,
    )
    options: ClassVar = {
        "dtype": HALF,
        "transposed": (False, True),
        "routing": ROUTINGS,
        "shared": (False, True),
        "shared_transposed": (False, True),
        "zero_rank": (False, True),
    }
    examples: ClassVar[Sequence[Example]] = (
        *(Example(routing, SMALL | {"routing": routing, "e": 4}) for routing in ROUTINGS),
        Example("one_expert", SMALL | {"e": 1, "dtype": "bf16"}),
        Example("16_experts", SMALL | {"e": 16, "shared": True}),
        Example("17_experts", SMALL | {"e": 17, "transposed": True}),
        Example("32_experts", SMALL | {"e": 32, "routing": "skewed"}),
        Example("rank_1_gets_nothing", SMALL | {"zero_rank": True}),
        Example("inf_nan", SMALL, {"input_tensor_range": [("inf", "nan"), (-1, 1)]}),
    )
    illegal: ClassVar[Sequence[Example]] = (
        Example("k_differs", SMALL, {"input_tensor_shape": [[512, 64], [2, 128, 32]]}),
        Example("weight_has_2_axes", SMALL, {"input_tensor_shape": [[512, 64], [64, 32]]}),
        Example("dtypes_differ", SMALL, {"input_tensor_dtype": ["fp16", "bf16"]}),
        Example("k2_above_12288", SMALL | {"shared": True, "k2": 12289}),
    )

    input_tensor_shape: Shapes = Field(
        description="The shapes of gmm_x [A,H], gmm_weight [e,H,N], two count vectors, mm_x [BS,H2] and "
        "mm_weight [H2,N2]. You may write [] for the count vectors, because the EP size decides "
        "their shapes."
    )
    output_tensor_shape: Shapes = Field((), description="No effect. The routing decides the output shapes.")
    output_tensor_dtype: Dtypes = Field(
        (), description="One dtype per output. If given, each must equal the dtype of gmm_x."
    )
    input_tensor_format: str | None = Field(None, description="No effect: every tensor is ND.")
    output_tensor_format: str | None = Field(None, description="No effect: every tensor is ND.")
    trans_gmm_weight_flag: Switch = Field(
        False, description="gmm_weight is stored as [e,N,H]. Write its shape as [e,N,H] too."
    )
    trans_mm_weight_flag: Switch = Field(
        False, description="mm_weight is stored as [N2,H2]. Write its shape as [N2,H2] too."
    )
    mm_out_flag: Switch = Field(False, description="Also compute the shared expert, mm_x @ mm_weight.")
    recv_count_zero_rank_list: Integers = Field((), description="Ranks that receive no rows, such as [1,3].")
    routing: Annotated[Word, OneOf(*ROUTINGS)] = Field(
        "random",
        description="How tokens choose experts. The choices depend on the seed. skewed: a few experts get "
        "most tokens. empty_experts: half of the experts get no tokens. empty_ranks: half of "
        "the ranks get no tokens.",
    )

    @abstractmethod
    def draw_counts(self, ranks: int, receivers: Sequence[int], random: np.random.Generator) -> Counts:
        """For an EP group of so many ranks. `receivers` are the places in it that may receive rows."""

    @abstractmethod
    def counts(self, rank: int) -> tuple[list[int], list[int]]:
        """send_counts and recv_counts."""

    def route(self, rank: int) -> Route:
        return _route(self, rank)

    @property
    def routes(self) -> Iterator[Route]:
        return map(self.route, range(self.ranks))

    @property
    def tokens_and_batches(self) -> Iterator[tuple[int, int]]:
        """Each rank's routed rows, and the rows of its mm_x. Nothing without a shared expert."""
        for rank in range(self.ranks if self.mm_out_flag else 0):
            yield sum(self.route(rank).held), self.shared_expert(rank)[0].shape[0]

    @property
    @abstractmethod
    def sent_row_bytes(self) -> int: ...

    @property
    def gmm_x(self) -> TensorSpec:
        """As its cell has it."""
        return self.listed(0, "gmm_x", Role.LEFT)

    @property
    def gmm_weight(self) -> TensorSpec:
        return self.listed(1, "gmm_weight", Role.RIGHT, self.trans_gmm_weight_flag)

    @property
    def rows(self) -> int:
        return prod(self.gmm_x.shape[:1])

    @property
    def experts(self) -> int:
        """On each rank. A row that has none still needs counts, to reach the kernel in a DFX scene."""
        return max(prod(self.gmm_weight.shape[:-2]), 1)

    def shared_expert(self, rank: int) -> tuple[TensorSpec, ...]:
        """mm_x and mm_weight, or nothing."""
        if not self.mm_out_flag:
            return ()
        weight = self.listed(5, "mm_weight", Role.RIGHT, self.trans_mm_weight_flag)
        return self.listed(4, "mm_x", Role.LEFT), weight

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        yield from self.operands(rank)

    def operands(self, rank: int) -> list[TensorSpec]:
        x = replace(self.gmm_x, shape=(sum(self.counts(rank)[0]), *self.gmm_x.shape[1:]))
        return [x, self.gmm_weight, *self.shared_expert(rank)]

    def busiest_rank(self) -> tuple[int, int]:
        rows = max(max(sum(route.held), sum(route.hosted)) for route in self.routes)
        x, shared = replace(self.gmm_x, shape=(rows, *self.gmm_x.shape[1:])), self.shared_expert(0)
        input_bytes = sum(
            prod(spec.shape) * spec.format.host.itemsize for spec in (x, self.gmm_weight, *shared)
        )
        shared_outputs = shared[0].shape[0] * shared[1].shape[-1] if shared else 0
        return input_bytes, rows * self.gmm_weight.shape[-1] + shared_outputs

    def check(self) -> None:
        x, weight = self.gmm_x, self.gmm_weight
        _check_product(x, "A,H", weight, "e,H,N", "trans_gmm_weight_flag")
        require(weight.shape[0] > 0, "input_tensor_shape", "gmm_weight has no experts")
        if shared := self.shared_expert(0):
            _check_product(shared[0], "BS,H2", shared[1], "H2,N2", "trans_mm_weight_flag")
        self.check_dtypes()

    def check_dtypes(self) -> None:
        x = self.gmm_x
        require_one_dtype(x, self.gmm_weight, *self.shared_expert(0))
        for dtype in self.output_tensor_dtype[: 1 + self.mm_out_flag]:
            message = f"found {dtype}, but the outputs have the dtype of gmm_x, {x.format.name}"
            require(dtype == x.format.name, "output_tensor_dtype", message)

    def shared_output(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        return {"mm_out": ops.matmul(x.mm_x, x.mm_weight)} if self.mm_out_flag else {}

    def prepare(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> Any:
        return self.counts(group.rank)

    def call(self, kernel: Any, x: Inputs[Tensor], group: Group, **keywords: object) -> tuple[Tensor, ...]:
        """Both entries take a transposed weight as it is stored, with a flag."""
        weight = x.gmm_weight
        if self.trans_gmm_weight_flag:
            weight, keywords["trans_gmm_weight"] = weight.mT, True
        keywords.update(x.given("mm_x", "mm_weight"))
        if self.mm_out_flag and self.trans_mm_weight_flag:
            keywords["mm_weight"], keywords["trans_mm_weight"] = x.mm_weight.mT, True
        return tuple(kernel(x.gmm_x, weight, group.ep.hcom, group.ep.size, *x.prepared, **keywords))

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        m, e, k, n, k2, n2 = (point[name] for name in cls.sizes)
        weight = [e, n, k] if point["transposed"] else [e, k, n]
        shared = [-(-m // TOP_K), k2], [n2, k2] if point["shared_transposed"] else [k2, n2]
        return {
            "input_tensor_shape": [[m, k], weight, [], [], *shared],
            "input_tensor_dtype": [*[point["dtype"]] * 2, "int64", "int64", *[point["dtype"]] * 2],
            "input_tensor_range": [(-1, 1), (-1, 1), [], [], (-1, 1), (-1, 1)],
            "trans_gmm_weight_flag": point["transposed"],
            "trans_mm_weight_flag": point["shared_transposed"],
            "mm_out_flag": point["shared"],
            "recv_count_zero_rank_list": [1] if point["zero_rank"] else None,
            "routing": point["routing"],
        }

    def point(self) -> Point:
        e, k, n = self.gmm_weight.shape
        stored = next((shape for shape in self.input_tensor_shape[5:6] if len(shape) == 2), (1, 1))
        k2, n2 = stored[::-1] if self.trans_mm_weight_flag else stored
        if not self.mm_out_flag:
            # The cells are not used, and may hold anything.
            k2, n2 = (min(max(length, 1), self.sizes[name].high) for name, length in (("k2", k2), ("n2", n2)))
        return {
            "m": self.rows,
            "e": e,
            "k": k,
            "n": n,
            "k2": k2,
            "n2": n2,
            "dtype": self.gmm_x.format.name,
            "transposed": self.trans_gmm_weight_flag,
            "routing": self.routing,
            "shared": self.mm_out_flag,
            "shared_transposed": self.trans_mm_weight_flag,
            "zero_rank": bool(self.recv_count_zero_rank_list),
        }

    def exchange_arguments(self, rank: int) -> list[Argument]:
        """The C symbol's group, its size and the counts."""
        layout = layout_of(self)
        return [
            Argument("group", "ep" if layout.ep else "world"),
            *integers(len(layout.ep_group(rank))),
            *(Argument("integers", counts) for counts in self.counts(rank)),
        ]

    def routed_form(
        self, rank: int, golden: str, outputs: list[Argument], program_files: tuple[str, str]
    ) -> SavedForm:
        """`outputs` end the C symbol's arguments. `program_files` are the runner's out and mm_out."""
        (send, receive), (out, mm_out) = self.counts(rank), program_files
        arguments = [
            *(Argument("stored", name) for name in ("gmm_x", "gmm_weight")),
            *(NULL, NULL),
            *(Argument("stored", name) for name in ("mm_x", "mm_weight")),
            *self.exchange_arguments(rank),
            *integers(self.trans_gmm_weight_flag, self.mm_out_flag and self.trans_mm_weight_flag),
            *outputs,
        ]
        files = {
            "out": OutputFiles("cpu_out.bin", "output_hccl.bin", out, "output.bin"),
            "mm_out": OutputFiles("cpu_mm_out.bin", "mm_out_hccl.bin", mm_out, "mm_out.bin"),
            "permute_out": OutputFiles(
                "cpu_permute_out.bin", "permute_out_hccl.bin", "npu_permute_out.bin", "permute_out.bin"
            ),
        }
        counts = {"send_counts": send, "recv_counts": receive}
        count_dtype = "int32" if self.input_tensor_dtype[2:3] == ("int32",) else "int64"
        return listed_form(
            self, {"family": golden}, arguments, files=files, counts=counts, count_dtype=count_dtype
        )


@lru_cache(maxsize=64)
def _route(row: RoutedMatmul, rank: int) -> Route:
    members = layout_of(row).ep_group(rank)
    return Route(_counts(row, members), members.index(rank))


@lru_cache(maxsize=16)
def _counts(row: RoutedMatmul, members: tuple[int, ...]) -> Counts:
    require(
        row.rows <= _ROUTABLE_ROWS and row.experts <= _ROUTABLE_EXPERTS,
        "input_tensor_shape",
        f"A={row.rows} and e={row.experts} are too many to route",
    )
    column, excluded = "recv_count_zero_rank_list", row.recv_count_zero_rank_list
    for rank in excluded:
        require(0 <= rank < row.ranks, column, f"there is no rank {rank} among {row.ranks}")
    for group in layout_of(row).ep or [members]:
        require(not set(group) <= set(excluded), column, f"one of the ranks {list(group)} must receive rows")
    receivers = [place for place, rank in enumerate(members) if rank not in excluded]
    seed, turn = [row.seed or 0, members[0]], row.routing_round
    counts = row.draw_counts(len(members), receivers, np.random.default_rng(seed))
    if not turn:
        return counts
    again = dealt_again(counts, turn, np.random.default_rng([*seed, turn]))
    is_spoiled = _suit_old_links(row, counts.sum(2).flat) and not _suit_old_links(row, again.sum(2).flat)
    return np.roll(counts, turn, axis=2) if is_spoiled or row.routing == "even" else again


def _suit_old_links(row: RoutedMatmul, rows_by_peer: Iterable[int]) -> bool:
    return all(2 * MB <= rows * row.sent_row_bytes <= 100 * MB for rows in rows_by_peer)


def _check_product(x: TensorSpec, x_axes: str, weight: TensorSpec, weight_axes: str, flag: str) -> None:
    require_axes(x, x_axes)
    require_axes(weight, weight_axes)
    (k, n), inner = weight.shape[-2:], x.shape[1]
    if inner != k:
        hint = f" Is {flag} meant to be {int(not weight.transposed)}?" if inner == n else ""
        raise ColumnError("input_tensor_shape", f"{x.name} has H={inner} but {weight.name} has H={k}.{hint}")
