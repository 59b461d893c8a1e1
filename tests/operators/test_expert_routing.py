"""The kinds of routing, and ids from a file."""

import numpy as np
import pytest

import mc2_harness as mc2
from mc2_harness.cases.case import Case
from mc2_harness.op_interface.placement import rounds_of
from op_class.parts.expert_routing import ROUTINGS, RoutedTokens

RANKS, TOKENS, TOP_K, LOCAL = 4, 200, 3, 4
EXPERTS = RANKS * LOCAL


class Router(RoutedTokens):
    inputs = golden = fused = RoutedTokens.check  # only its routing is used


def routings(top_k=TOP_K, tokens=(TOKENS,) * RANKS, **cells):
    case = Router(case_name="", world_size=RANKS, **cells)
    return [each.route(tokens, top_k, EXPERTS, RANKS) for each in rounds_of(case)]


@pytest.mark.parametrize("kind", ROUTINGS)
def test_each_kind_is_what_it_says_in_every_round(kind):
    rounds = routings(routing=kind)
    assert len({np.stack(each.ids).tobytes() for each in rounds}) == 3
    for each in rounds:
        ids = np.concatenate(each.ids)
        assert ids.shape == (RANKS * TOKENS, TOP_K) and all(len(set(row)) == TOP_K for row in ids)
        by_expert = np.bincount(ids.ravel(), minlength=EXPERTS)
        by_rank = by_expert.reshape(RANKS, LOCAL).sum(1)
        assert (each.masked_rank is not None) == (kind == "masked_rank")
        assert {
            "skewed": by_expert.max() > 8 * np.median(by_expert),
            "hot_expert": (by_expert == len(ids)).sum() == 1,
            "empty_experts": (by_expert == 0).sum() == EXPERTS // 2,
            "idle_rank": (by_rank == 0).sum() == 1,
            "full_buffer": by_rank.max() == ids.size,
        }.get(kind, by_expert.max() < 2 * by_expert.min())


def test_a_routing_that_cannot_exist_is_refused():
    with pytest.raises(mc2.ColumnError, match="cannot choose 17 different ids among 16"):
        routings(17)
    with pytest.raises(mc2.ColumnError, match="idle_rank leaves 12 ids"):
        routings(13, routing="idle_rank")


def test_ranks_and_rounds_take_a_files_tokens_in_order(tmp_path):
    rows = (np.arange(15)[:, None] + np.arange(TOP_K)) % EXPERTS
    np.save(tmp_path / "ids.npy", rows.reshape(5, 3, TOP_K))
    rounds = routings(tokens=(1, 2, 0, 1), routing_file=str(tmp_path / "ids.npy"))
    assert [len(own) for own in rounds[0].ids] == [1, 2, 0, 1]
    assert (np.concatenate([own for each in rounds for own in each.ids]) == rows[:12]).all()
    repeated = routings(tokens=(15,) * RANKS, routing_file=str(tmp_path / "ids.npy"))
    assert [each.ids[1][0, 0] for each in repeated] == [0, 5, 10]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([[0, 1, 2], [4, 5, 4]], r"token 1 an id twice: \[4, 5, 4\]"),
        ([[0, 1, 16]], "token 0 an id outside 0 to 15"),
        ([[0, 1, -1]], "token 0 an id outside 0 to 15"),
        ([[0, 1, 2**32 + 2]], "token 0 an id outside 0 to 15"),
        ([[0, 1]], r"has the shape \[1, 2\], expected \[tokens, 3\]"),
        (np.zeros((0, 3), int), "has the shape"),
        ([[0.0, 1, 2]], "holds float64"),
        (np.array([[0, 1, 2]], object), "not a readable .npy file"),
        (b"0 1 2", "not a readable .npy file"),
        (None, "not a readable .npy file"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    path = tmp_path / "ids.npy"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content is not None:
        np.save(path, content)
    with pytest.raises(mc2.ColumnError, match=message):
        routings(routing_file=str(path))


def test_a_changed_file_makes_another_case(tmp_path):
    path = tmp_path / "ids.npy"
    fingerprints = [Case.of({"routing_file": str(path)}).fingerprint]
    for rows in ([[0, 1]], [[0, 1], [1, 0]], [[0, 1]]):
        np.save(path, rows)
        fingerprints.append(Case.of({"routing_file": str(path)}).fingerprint)
    assert len(set(fingerprints)) == 3 and fingerprints[1] == fingerprints[3]
