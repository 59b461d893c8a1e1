"""The stand-in has CANN's refusals and defects. Without them, a pass over it would say too much."""

import json
import subprocess
import sys

import pytest

from tests.standin.machine import StandIn
from tests.tool import ROOT

pytestmark = pytest.mark.slow

PORTS = {"HCCL_NPU_SOCKET_PORT_RANGE": "auto"}
# A function of oddities.py, the chip, some variables, and the largest output or a part of the error.
CALLS = [
    ("all_reduce", "910B", PORTS | {"STANDIN_CANN": "9.0.0"}, "do not work with HCCL_NPU_SOCKET_PORT_RANGE"),
    ("all_reduce", "910B", PORTS | {"STANDIN_CANN": "9.1.0"}, 8),
    ("gather_short_k", "910B", {}, 128),
    ("gather_short_k", "910D", {}, "[256, 65535)"),
    ("scatter_short_scale", "910C", {}, 3 * 512),
    ("scatter_with_bias", "910B", {}, 512),
    ("scatter_in_blocks", "910D", {}, "blockSize must be 0"),
    ("exchange_transposed", "910C", {}, "x2 must be contiguous"),
    ("dispatch", "910C", {}, "The rank size"),
    ("dispatch", "910D", {"STANDIN_CANN": "8.5.0"}, "A pair's traffic"),
    ("grouped_view", "910B", {}, 2),
    ("quant_sum", "910D", {}, 2),
    ("quant_sum_of_one_row", "910D", {}, "multiple of the ranks"),
    ("quant_sum_after_a_collective", "910D", {}, 1),
    ("second_buffer", "910D", {}, "exists"),
    ("fetch_beyond", "910D", {}, 7),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    standin = StandIn(tmp_path_factory.mktemp("oddities"), packages=True)
    calls = json.dumps([call[:-1] for call in CALLS])
    command = [sys.executable, "-m", "tests.standin.oddities", standin.folder, calls]
    subprocess.run(command, env=standin.environment(), cwd=ROOT, check=True, timeout=300)
    return standin.folder


@pytest.mark.parametrize("index", range(len(CALLS)), ids=[f"{name}-{chip}" for name, chip, *_ in CALLS])
def test_the_call_goes_as_it_does_in_cann(folder, index):
    met, expected = json.loads((folder / f"{index}.json").read_text()), CALLS[index][-1]
    assert expected in met if isinstance(expected, str) else met == expected, met
