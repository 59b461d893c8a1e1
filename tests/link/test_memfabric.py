"""The real wheel moves no bytes without an NPU. It gives signatures and an error, a stand-in the rest."""

import inspect
import operator
import re
import subprocess
import sys

import pytest

from tests.link import engine
from tests.link.runs import drive
from tests.standin.build import _once

pytestmark = pytest.mark.slow

VERSION = "1.3.0"
FLAGS = "--world_size 2 --transport memfabric --sizes 32K 64K --time-budget 0.02"
CALLS = [
    "set_log_level",
    "create_config_store",
    *(f"TransferEngine.{name}" for name in vars(engine.TransferEngine) if not name.startswith("_")),
]


@pytest.fixture(scope="module")
def wheel():
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", f"memfabric_hybrid=={VERSION}", "-t"]
    name = f"memfabric_hybrid-{VERSION}-{sys.implementation.cache_tag}"
    return _once(name, lambda folder: subprocess.run([*pip, folder], check=True))


@pytest.fixture(scope="module")
def runs(tmp_path_factory, wheel):
    return drive(
        tmp_path_factory.mktemp("memfabric"),
        sound=[f"{FLAGS} --threads 2 --data_op_type rdma", ["stand_in_engine"]],
        lost=[FLAGS, ["stand_in_engine"], ["batch_loses_last_block", 0]],
        refused=[FLAGS, ["stand_in_engine"], ["batch_loses_last_block", -2004]],
        real=[FLAGS, ["importing_from", str(wheel)]],
        missing=[FLAGS],
    )


def test_the_stand_in_has_the_wheels_signatures(wheel):
    script = f"""
import memfabric_hybrid as library, operator
for call in {CALLS}:
    print(operator.attrgetter(call)(library).__doc__.splitlines()[0])
print(*(f"{{name}}={{int(way)}}" for name, way in library.TransDataOpType.__members__.items()))
"""
    *signatures, ways = subprocess.check_output(
        [sys.executable, "-c", script], cwd=wheel, text=True
    ).splitlines()
    for call, signature in zip(CALLS, signatures, strict=True):
        ours = inspect.signature(operator.attrgetter(call)(engine))
        assert re.findall(r"[(,] ?(\w+): ", signature) == list(ours.parameters)
    assert {f"{way.name}={way.value}" for way in engine.TransDataOpType} <= set(ways.split())


def test_without_a_driver_the_wheels_reason_is_one_line(runs):
    ran = runs["real"]
    assert ran.status == 2
    error = ran.text.splitlines()[-1]
    assert error.startswith("error: MemFabric cannot start: initialize returned -1")
    assert "Failed to determine driver version" in error
    assert not list(ran.out.glob("link/*"))


def test_without_the_wheel_the_extra_is_named(runs):
    assert runs["missing"].status == 2
    assert "mc2-test[memfabric]" in runs["missing"].text


def test_transfers_and_pairs_go_through_the_engine(runs):
    ran = runs["sound"]
    assert "every byte arrived unchanged" in ran.text
    assert len(ran.rows(part="transfers", transport="memfabric rdma", threads=2)) == 4
    assert {row["sender"] for row in ran.rows(part="pairs")} == {"0", "1"}


def test_a_block_that_never_arrives_fails_the_run(runs):
    assert runs["lost"].status == 1
    assert "rank 0 -> rank 1, block 31 of 32 (32 KiB), offset 0: 0x00 in place of" in runs["lost"].text


def test_a_return_code_fails_the_run(runs):
    assert runs["refused"].status == 1
    assert "MemFabric's write returned -2004" in runs["refused"].text
