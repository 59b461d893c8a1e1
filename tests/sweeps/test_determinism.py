import re

import pytest

from tests.sweeps.books import ALL_REDUCE, GATHER, KERNELS, book, case, deed
from tests.tool import launch


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("determin")
    book(folder, [*map(deed, ("needs_deterministic_mode", "steadily_wrong", "random", "last_bit"))])
    book(folder, [case("two_outputs", gather_output=True)], GATHER)
    return launch(folder, "--xlsx", folder, "--scene", "determin", "--world_size", 2, "--kernels", KERNELS)


def test_a_steady_kernel_passes_in_deterministic_mode(run):
    assert run.records["needs_deterministic_mode"].status == "PASS"


def test_every_output_of_every_rank_has_its_md5(run):
    first, second = run.records["two_outputs"].md5
    assert first["gather_out"] == second["gather_out"] and first["output"] != second["output"]
    assert re.fullmatch("[0-9a-f]{32}", first["output"])


def test_a_random_kernel_fails(run):
    record = run.records["random"]
    assert (record.status, record.fault, record.ranks) == ("FAIL", "nondeterministic", [0, 1])


def test_one_bit_is_found_with_its_place_and_size(run):
    record = run.records["last_bit"]
    assert (record.status, record.fault, record.ranks) == ("FAIL", "nondeterministic", [1])
    assert re.search(
        r"rank 1 late, output differs in 1 of \d+ elements, by up to 0\.0.* at \[1, 2\]", record.message
    )


def test_a_steadily_wrong_kernel_does_not_pass(run):
    record = run.records["steadily_wrong"]
    assert (record.status, record.repeatable) == ("FAIL", [True, True])
    assert record.fault != "nondeterministic"


def test_the_csv_file_is_true_only_for_ranks_that_pass(run):
    rows = run.csv(f"{ALL_REDUCE}_determin.csv")
    assert len(rows) == 8
    assert {(name, rank) for name, rank, verdict in rows if verdict == "True"} == {
        ("needs_deterministic_mode", "0"),
        ("needs_deterministic_mode", "1"),
        ("last_bit", "0"),
    }


def test_equal_weights_must_give_equal_digests(tmp_path):
    path = book(tmp_path, [case("same"), deed("last_bit")], GATHER)
    run = launch(tmp_path, "--xlsx", path, "--weight_same", 1, "--world_size", 4, "--kernels", KERNELS)
    assert run.records["same"].status == "PASS"
    odd = run.records["last_bit"]
    assert (odd.status, odd.ranks) == ("FAIL", [3]) and "MD5" in odd.message
    assert run.csv("md5_res.csv") == [["same", "True"], ["last_bit", "False"]]
