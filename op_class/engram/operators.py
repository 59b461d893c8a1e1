"""Engram: a lookup in a table that lies in the ranks' host memory, and its sparse gradient."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from mc2_harness import Example, register
from mc2_harness.cases.columns import Integer, Integers, OneOf, RankLists, Shapes, Switch, Word
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.saved_form import SavedForm
from mc2_harness.op_interface.space import Point, Size
from mc2_harness.tensors.formats import INT32
from mc2_harness.tensors.specs import Role, TensorSpec
from op_class.common import MC2_OP, require, world_sizes
from op_class.engram.lookups import ID_PATTERNS, Ids, Lookup, draw_ids, shifted
from op_class.parts.expert_checks import require_axes, require_one_dtype
from op_class.parts.model_layers import DECODE_TOKENS, PREFILL_TOKENS, RANKS
from op_class.parts.saved_forms import (
    listed_form,
)

_SMALL = {"entries": 37, "hidden": 128, "tokens": 65}
# Every rank draws all ranks' ids, and so does the planning of a run.
_MOST_IDS = 2**27
_PATTERNS_TEXT = (
    "How the ids are generated from the seed. repeated: each id occurs about 4 times. hot: "
    "most ids point to a few rows. edges: the first and last row of each shard. one_owner: "
    "all ids point to one rank."
)


class _Engram(MC2_OP):
    """Global id g is row g % E of rank g // E."""

    entry = "ElasticBuffer"
    changes_routing = True
    chips: ClassVar = {"910D": world_sizes(2, 1024)}
    sizes: ClassVar = {"entries": Size(0), "hidden": Size(128, multiple=128), "tokens": Size(0)}
    options: ClassVar = {"dtype": ("bf16", "fp16", "fp32"), "ids": ID_PATTERNS, "idle_rank": (False, True)}
    examples: ClassVar[tuple[Example, ...]] = (
        *(Example(pattern, _SMALL | {"ids": pattern}) for pattern in ID_PATTERNS),
        Example("rank_0_asks_nothing", _SMALL | {"idle_rank": True}),
        Example("nobody_asks", _SMALL | {"tokens": 0}),
        Example("one_row_each", _SMALL | {"entries": 1}),
        Example("room_to_spare", _SMALL, {"num_max_tokens_per_rank": 100}),
        Example("inf_nan", _SMALL, {"input_tensor_range": [("inf", "nan"), [], ("inf", "nan")]}),
    )
    models = tuple(
        Example(
            f"h{hidden}_{stage}", {"ranks": RANKS, "entries": 1 << 16, "hidden": hidden, "tokens": tokens}
        )
        for hidden in (128, 1024)
        for stage, tokens in (("decode", DECODE_TOKENS), ("prefill", PREFILL_TOKENS))
    )
    illegal: ClassVar[tuple[Example, ...]] = (
        Example("hidden_100", _SMALL | {"hidden": 100}),
        Example("int64_ids", _SMALL, {"input_tensor_dtype": ["bf16", "int64", "bf16"]}),
        Example("int8_table", _SMALL, {"input_tensor_dtype": ["int8", "int32", "int8"]}),
        Example("too_many_ids", _SMALL | {"training": True}, {"num_max_tokens_per_rank": 64}),
    )

    input_tensor_shape: Shapes = Field(
        description="The shapes on one rank: the table's shard [E,H] and the ids [T]. EngramFetchGrad also "
        "has the gradients [T,H]."
    )
    id_pattern: Annotated[Word, OneOf(*ID_PATTERNS)] = Field("uniform", description=_PATTERNS_TEXT)
    idle_rank_list: Integers = Field((), description="Ranks that fetch no rows, such as [0,3].")
    indices: RankLists = Field(
        (),
        description="Each rank's ids, such as [[5,1,5],[1,6]]. They replace T, id_pattern and "
        "idle_rank_list.",
    )
    num_max_tokens_per_rank: Annotated[Integer, Field(ge=0)] | None = Field(
        None,
        description="In training, the maximum number of ids on a rank. Empty: the largest number that any "
        "rank has.",
    )

    @property
    def is_training(self) -> bool:
        return True

    @property
    def storage(self) -> TensorSpec:
        return self.listed(0, "storage", Role.DATA, on_host=True)

    @property
    def entries(self) -> int:
        return prod(self.storage.shape[:1])

    @property
    def most_tokens(self) -> int:
        return max(map(len, _ids(self)))

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        ids = _ids(self)[rank].tolist()
        written = self.listed(1, "indices", Role.INDEX)
        yield self.storage
        # An illegal shape must reach the kernel in a DFX scene.
        yield replace(
            written, shape=written.shape if prod(written.shape) == len(ids) else (len(ids),), values=ids
        )

    def check(self) -> None:
        indices = self.listed(1, "indices", Role.INDEX)
        require_axes(self.storage, "E,H")
        require_axes(indices, "T")
        require_one_dtype(self.storage)
        require(
            indices.format is INT32,
            "input_tensor_dtype",
            f"the ids are {indices.format.name}, expected int32",
        )
        if self.is_training and (room := self.num_max_tokens_per_rank) is not None:
            needed = max(self.most_tokens, 1)
            require(room >= needed, "num_max_tokens_per_rank", f"found {room}, expected at least {needed}")

    def fetched(self, x: Inputs[Value], ops: SmallOps) -> Value:
        lookup = _lookup(self, ops.group.rank)
        rows = ops.all_to_all_v(ops.take(x.storage, lookup.served_rows), lookup.served, lookup.asked)
        if sum(lookup.asked) < len(lookup.ids):
            rows = rows.map(lambda found: torch.cat([found, found.new_zeros((1, found.shape[1]))]))
        return ops.take(rows, lookup.by_token)

    def prepare(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> Any:
        """One buffer serves the whole case, so a table that outlives the next write shows."""
        buffer, table = x.prepared, x.storage
        if buffer is None:
            buffer_class: Any = kernels.ElasticBuffer
            size = buffer_class.get_engram_storage_size_hint(len(table), table.shape[-1], table.dtype)
            room = self.num_max_tokens_per_rank
            training = {"num_max_tokens_per_rank": max(self.most_tokens, 1) if room is None else room}
            keywords = {**training, "with_grad": True} if self.is_training else {}
            # A communicator takes one buffer in its life, even if that one is destroyed.
            buffer = buffer_class(group.for_one_case().on_device, num_cpu_bytes=size, **keywords)
        buffer.engram_write(table)
        return buffer

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        return {
            "input_tensor_shape": [[point["entries"], point["hidden"]], [point["tokens"]]],
            "input_tensor_dtype": [point["dtype"], "int32"],
            "input_tensor_range": [(-1, 1), []],
            "id_pattern": point["ids"],
            "idle_rank_list": [0] if point["idle_rank"] else None,
        }

    def point(self) -> Point:
        entries, hidden = self.storage.shape
        sizes = {"entries": entries, "hidden": hidden, "tokens": self.most_tokens}
        options = {"dtype": self.storage.format.name, "ids": self.id_pattern}
        return {**sizes, **options, "idle_rank": bool(self.idle_rank_list)}


@register("EngramFetch")
class EngramFetch(_Engram):
    """Each rank fetches table rows by id, bit-exact. An id past the end of the table gives zeros."""

    options: ClassVar = {**_Engram.options, "ids": (*ID_PATTERNS, "beyond"), "training": (False, True)}
    examples = (
        *_Engram.examples,
        Example("beyond", _SMALL | {"ids": "beyond"}),
        Example("empty_table", _SMALL | {"entries": 0}),
    )

    id_pattern: Annotated[Word, OneOf(*ID_PATTERNS, "beyond")] = Field(
        "uniform", description=f"{_PATTERNS_TEXT} beyond: every third id is past the end of the table."
    )
    with_grad: Switch = Field(False, description="Use the training kernel instead of the inference kernel.")

    @property
    def is_training(self) -> bool:
        return self.with_grad

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        return {"fetched": self.fetched(x, ops)}

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        return {"fetched": kernels.in_graph(_fetch)(x.prepared, x.indices, self.with_grad)}

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        return super().cells(point) | {"with_grad": point["training"]}

    def point(self) -> Point:
        return {**super().point(), "training": self.with_grad}

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        return listed_form(self, {"family": "engram_fetch"})


@register("EngramFetchGrad")
class EngramFetchGrad(_Engram):
    """The backward pass of a fetch. The rank that owns a fetched row sums that row's gradients in fp32."""

    examples = (
        *_Engram.examples,
        Example("positive", _SMALL | {"ids": "hot"}, {"input_tensor_range": [(-1, 1), [], (0, 1)]}),
    )
    illegal = (
        *_Engram.illegal,
        Example("dtypes_differ", _SMALL, {"input_tensor_dtype": ["bf16", "int32", "fp32"]}),
    )

    @property
    def gradient(self) -> TensorSpec:
        """As its cell has it."""
        return self.listed(2, "grad_fetched", Role.DATA)

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        yield from super().inputs(rank)
        yield replace(self.gradient, shape=(len(_ids(self)[rank]), *self.gradient.shape[1:]))

    def check(self) -> None:
        super().check()
        found, wanted = list(self.gradient.shape), [*self.input_tensor_shape[1], self.storage.shape[1]]
        require(found == wanted, "input_tensor_shape", f"the gradient is {found}, expected {wanted}")
        require_one_dtype(self.storage, self.gradient)
        rows = self.ranks * self.entries
        require(
            all((ids < rows).all() for ids in _ids(self)),
            "indices" if self.indices else "input_tensor_shape",
            f"the table has {rows} rows, and an id beyond it has no defined gradient",
        )

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        lookup = _lookup(self, ops.group.rank)
        rows = ops.all_to_all_v(ops.take(x.grad_fetched, lookup.by_owner), lookup.asked, lookup.served)
        return {
            "fetched": self.fetched(x, ops),
            "grad_unique": ops.segment_sum(rows, lookup.segments, len(lookup.distinct_rows.host)),
            "unique_local_entry": ops.given(lookup.distinct_rows),
        }

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        fetched, sums, entries = kernels.in_graph(_fetch_with_gradient)(x.prepared, x.indices, x.grad_fetched)
        return {"fetched": fetched, "grad_unique": sums, "unique_local_entry": entries}

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        entries, hidden, tokens = (point[name] for name in cls.sizes)
        return super().cells(point) | {
            "input_tensor_shape": [[entries, hidden], [tokens], [tokens, hidden]],
            "input_tensor_dtype": [point["dtype"], "int32", point["dtype"]],
            "input_tensor_range": [(-1, 1), [], (-1, 1)],
        }

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        return listed_form(self, {"family": "engram_fetch_grad"})


def _fetch(buffer: Any, indices: Tensor, training: bool) -> Any:
    result = buffer.engram_fetch(indices)()
    return result[0] if training else result


def _fetch_with_gradient(buffer: Any, indices: Tensor, gradient: Tensor) -> Any:
    """A context serves one gradient only, so every call fetches again."""
    fetched, context = buffer.engram_fetch(indices)()
    return fetched, *buffer.engram_fetch_grad(gradient, context)


@lru_cache(maxsize=8)
def _ids(row: _Engram) -> list[Ids]:
    rows = row.ranks * row.entries
    require(rows <= INT32.largest, "input_tensor_shape", f"int32 cannot number {rows} rows")
    if row.indices:
        require(len(row.indices) == row.ranks, "indices", f"expected one list for each of {row.ranks} ranks")
        largest = max(max(own, default=0) for own in row.indices)
        require(largest <= INT32.largest, "indices", f"{largest} is not an int32")
        return [shifted(np.array(own, np.int64), row.routing_round, rows) for own in row.indices]
    for rank in row.idle_rank_list:
        require(0 <= rank < row.ranks, "idle_rank_list", f"there is no rank {rank} among {row.ranks}")
    wanted = prod(row.listed(1, "indices", Role.INDEX).shape)
    require(
        wanted * row.ranks <= _MOST_IDS, "input_tensor_shape", f"T={wanted} ids per rank are too many to draw"
    )
    tokens = [0 if rank in row.idle_rank_list else wanted for rank in range(row.ranks)]
    return draw_ids(
        row.id_pattern, tokens, row.entries, np.random.default_rng([row.seed or 0, row.routing_round])
    )


@lru_cache(maxsize=4)
def _lookup(row: _Engram, rank: int) -> Lookup:
    return Lookup(_ids(row), row.entries, rank)
