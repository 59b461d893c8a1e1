"""Real ranks on gloo, sound and faulty."""

import re
from itertools import permutations

import pytest

from tests.link.runs import drive, ran_of
from tests.standin.machine import StandIn
from tests.tool import start

pytestmark = pytest.mark.slow

TRANSFERS = "--world_size 2 --parts transfers --sizes 32K 32K --time-budget 20"
COLLECTIVES = "--world_size 2 --parts collectives --sizes 32K 32K --time-budget 0.01"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return drive(
        tmp_path_factory.mktemp("link"),
        sound=["--world_size 3 --sizes 32K 100K --threads 2 --pair 2 0 --time-budget 0.02"],
        # A warm-up and 100 single writes, a batch of warm-up, and then block 5 of the third timed batch.
        flipped=[TRANSFERS, ["flip_sent", 0, 32768, 101 + 3 * 32 + 5, 12345]],
        flipped_pair=["--world_size 3 --parts pairs --sizes 32K 32K", ["flip_sent", 2, 32768, 2, 0]],
        flipped_sum=[COLLECTIVES, ["flip_given", "reduce_scatter", 0, 2, 16384 + 400]],
        flipped_block=[COLLECTIVES, ["flip_given", "all_to_all", 1, 1, 77]],
        hung=["--world_size 2 --parts transfers --sizes 8K 8K --timeout 1", ["hang", 0, 8192, 2]],
    )


def test_a_sound_run_measures_every_size_collective_and_pair(runs):
    ran = runs["sound"]
    assert ran.status == 0 and "every byte arrived unchanged" in ran.text, ran.text
    transfers = ran.rows(part="transfers", sender=2, receiver=0, threads=2)
    assert [(row["operation"], row["size_bytes"]) for row in transfers] == [
        (operation, size) for size in ("32768", "65536") for operation in ("write", "batch_write")
    ]
    assert {(row["operation"], row["size_bytes"]) for row in ran.rows(part="collectives")} == {
        (name, size)
        for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
        for size in ("32760", "65532")
    }
    pairs = {(int(row["sender"]), int(row["receiver"])) for row in ran.rows(part="pairs")}
    assert pairs == set(permutations(range(3), 2))
    [plot] = ran.out.glob("link/*/link.png")
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_rates_follow_from_the_times(runs):
    for row in runs["sound"].rows():
        blocks = 32 if row["operation"] == "batch_write" else 1
        rate = blocks * int(row["size_bytes"]) / float(row["time_us"]) / 1e3
        assert float(row["gb_per_s"]) == pytest.approx(rate, abs=1e-4)
        if row["part"] == "collectives":
            share = 4 / 3 if row["operation"] == "all_reduce" else 2 / 3
            assert float(row["bus_gb_per_s"]) == pytest.approx(share * rate, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("flipped", "rank 0 -> rank 1, block 5 of 32 (32 KiB), offset 12345"),
        ("flipped_pair", "rank 2 -> rank 0, block 0 of 1 (32 KiB), offset 0"),
        ("flipped_sum", "reduce_scatter of 32 KiB, rank 1's sum, offset 400"),
        ("flipped_block", "all_to_all of 32 KiB, rank 1 -> rank 0, block 1, offset 77"),
    ],
)
def test_one_flipped_bit_in_one_call_fails_the_run(runs, name, place):
    ran = runs[name]
    assert ran.status == 1
    assert f"FAIL  corrupted data: {place}: 0x" in ran.text
    assert "unchanged" not in ran.text


def test_a_failed_run_keeps_its_figures_and_marks_them(runs):
    [row] = runs["flipped"].rows()
    assert (row["operation"], row["calls"]) == ("write", "100")
    assert row["run_failure"].startswith("corrupted data")


def test_a_hang_fails_and_names_the_route(runs):
    assert runs["hung"].status == 1
    assert "FAIL  timeout in rank 0 -> rank 1, write of 8 KiB" in runs["hung"].text


def test_torchrun_drives_hccl_on_the_npu_device(tmp_path):
    standin = StandIn(tmp_path / "npu")
    # Every flag that fits this transport, since torchrun refuses those that abbreviate two of its own.
    flags = "--parts transfers collectives --sizes 32K 32K --threads 2 --pair 1 0 --time-budget 0.01"
    words = ["link", *flags.split(), "--transport", "torch", "--timeout", 30]
    # Spares torchrun itself the import of torch_npu.
    environment = standin.environment() | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    ran = ran_of(start(tmp_path, *words, env=environment, torchrun=2))
    assert ran.status == 0, ran.text
    assert len(re.findall("hccl, 2 ranks on the npu device", ran.text)) == 1
    assert len(ran.rows(device="npu", chip="910B", transport="hccl")) == 2 + 4
    assert all(standin.calls("HcclCommInit", rank=rank) for rank in range(2))
