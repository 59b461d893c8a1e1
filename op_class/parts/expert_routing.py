"""The experts that each token chooses: drawn in one of several kinds, or read from a model's file."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from mc2_harness import ColumnError, Operator, choice
from mc2_harness.op_interface.extras import Extras
from op_class.common import require

Ids = NDArray[np.int32]

ROUTINGS = ("uniform", "skewed", "hot_expert", "empty_experts", "idle_rank", "full_buffer", "masked_rank")
_ROUNDS = 3
# Every rank draws a score for each token of each rank and each expert, and so does the planning of a run.
_MOST_SCORES = 2**28
# No random score is so far from another.
_CERTAIN = 1000


class Routing:
    """A rank's ids are drawn when they are first asked for, since planning needs only a few ranks'."""

    def __init__(self, ranks: int, draw: Callable[[int], Ids], masked_rank: int | None = None) -> None:
        self._ranks = ranks
        self.ids_of = cache(draw)
        """Takes a rank, and gives [tokens, top_k]. No id is twice in a row."""
        self.masked_rank = masked_rank
        """The rank whose tokens the operator must all mask."""

    @property
    def ids(self) -> list[Ids]:
        return [self.ids_of(rank) for rank in range(self._ranks)]


class RoutedTokens(Operator, Extras):
    """An operator whose tokens choose experts. The choice is another in each round."""

    changes_routing = True

    routing: str = choice(
        *ROUTINGS,
        doc="How tokens choose experts. skewed: a few experts get most tokens. hot_expert: one "
        "expert gets every token. empty_experts: half of the experts get no tokens. idle_rank: "
        "one rank receives nothing. full_buffer: one rank receives as many tokens as possible. "
        "masked_rank: all tokens of one rank are masked.",
    )
    routing_file: str = Field(
        "",
        description="A .npy file with expert ids from a real model, of shape [tokens, top_k]. It replaces "
        "the column routing.",
    )

    def route(self, tokens: Sequence[int], top_k: int, experts: int, hosts: int, special: int = 0) -> Routing:
        """Rank r has tokens[r] tokens. `hosts` ranks share the experts. `special` more ids follow those.

        It raises ColumnError and never gives ids that would be unsafe on a card, so DFX scenes may use it.
        """
        require(
            0 <= top_k <= experts + special,
            None,
            f"a token cannot choose {top_k} different ids among {experts + special}",
        )
        require(
            sum(tokens) * max(experts + special, 1) <= _MOST_SCORES,
            None,
            f"{sum(tokens)} tokens and {experts + special} experts are too many to route",
        )
        return _route(self, tuple(tokens), top_k, experts, max(hosts, 1), special)


def read_ids(path: str, top_k: int, experts: int) -> Ids:
    """[tokens, top_k], with every id checked."""
    try:
        stored = np.lib.format.open_memmap(path, mode="r")  # refuses pickled objects
    except (OSError, ValueError, EOFError) as error:
        raise ColumnError(
            "routing_file", f"{path} is not a readable .npy file of integers: {error}"
        ) from None

    def demand(holds: bool, problem: str) -> None:
        require(holds, "routing_file", f"{path} {problem}")

    demand(stored.dtype.kind in "iu", f"holds {stored.dtype}, expected integers")
    demand(
        stored.ndim >= 2 and stored.shape[-1] == top_k and stored.size > 0,
        f"has the shape {list(stored.shape)}, expected [tokens, {top_k}]",
    )
    rows = stored.reshape(-1, top_k)
    for is_wrong, problem in (
        ((rows < 0) | (rows >= experts), f"an id outside 0 to {experts - 1}"),
        (np.diff(np.sort(rows)) == 0, "an id twice"),
    ):
        token = int(is_wrong.any(1).argmax())
        demand(not is_wrong.any(), f"gives token {token} {problem}: {rows[token].tolist()}")
    return np.array(rows, np.int32)


@lru_cache(maxsize=4 * _ROUNDS)
def _route(
    case: RoutedTokens, tokens: tuple[int, ...], top_k: int, experts: int, hosts: int, special: int
) -> Routing:
    seed, number = case.seed or 0, case.routing_round
    if case.routing_file:
        require(case.routing == ROUTINGS[0], "routing", "must be empty or uniform when routing_file is given")
        ids = _dealt(read_ids(case.routing_file, top_k, experts + special), tokens, number)
        return Routing(len(tokens), ids.__getitem__)
    random = np.random.default_rng([seed, number])
    # The rank or the expert that stands out is another in the next round.
    turn = int(np.random.default_rng(seed).integers(2**30)) + number
    bias = _bias(case.routing, top_k, experts, hosts, special, turn, random)

    def draw(rank: int) -> Ids:
        own = np.random.default_rng([seed, number, 1 + rank])
        # The winners of a race of exponential waits are a draw without replacement, with the odds exp(bias).
        waits = own.standard_exponential((tokens[rank], len(bias)), np.float32).clip(min=2**-100)
        scores = np.log(waits) - bias.astype(np.float32)
        chosen = scores.argpartition(top_k - 1)[:, :top_k] if top_k else scores[:, :0]
        # Sorted first, since the order of a partition depends on the processor.
        return own.permuted(np.sort(chosen), axis=1).astype(np.int32)

    return Routing(len(tokens), draw, turn % len(tokens) if case.routing == "masked_rank" else None)


def _dealt(rows: Ids, tokens: Sequence[int], number: int) -> list[Ids]:
    """Ranks and rounds take the file's tokens in order. A short file is used again from its start."""
    start = number * min(sum(tokens), max(len(rows) // _ROUNDS, 1))
    return np.split(rows.take(start + np.arange(sum(tokens)), 0, mode="wrap"), np.cumsum(tokens)[:-1])


def _bias(
    kind: str, top_k: int, experts: int, hosts: int, special: int, turn: int, random: np.random.Generator
) -> NDArray[np.float64]:
    bias, local = np.zeros(experts + special), experts // hosts
    of_one_rank = slice(turn % hosts * local, (turn % hosts + 1) * local)
    if kind == "skewed":
        bias -= 2 * np.log1p(random.permutation(len(bias)))
    elif kind == "hot_expert" and experts:
        bias[turn % experts] = _CERTAIN
    elif kind == "full_buffer":
        bias[of_one_rank] = _CERTAIN
    elif kind == "empty_experts":
        bias[random.permutation(experts)[: max(min(experts // 2, len(bias) - top_k), 1)]] = -_CERTAIN
    elif kind == "idle_rank":
        bias[of_one_rank] = -_CERTAIN
    left = int((bias > -_CERTAIN).sum())
    require(top_k <= left, "routing", f"{kind} leaves {left} ids, and a token must choose {top_k}")
    return bias
