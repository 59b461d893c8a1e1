"""Which chips saturate under which variables, by the real torch_npu."""

import json
import subprocess
import sys

import pytest

from tests.standin.machine import DEVICE_NAMES, StandIn
from tests.tool import ROOT

FORCED, OFF = {"INF_NAN_MODE_FORCE_DISABLE": "1"}, {"INF_NAN_MODE_ENABLE": "0"}
SATURATES = [
    ("910B", {}, False),
    ("910B", FORCED, True),
    ("910C", FORCED | OFF, True),
    ("910D", FORCED | OFF, False),
    ("310P", {}, True),
]
# torch_npu reads the variables once, so each answer needs a process of its own.
PROGRAM = """
import json, os, sys
import torch_npu
from mc2_harness.devices.npu import Npu
for variables in json.loads(sys.argv[1]):
    if not os.fork():
        os.environ.update(variables)
        print(Npu(0).saturates, flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.slow
def test_saturation_is_expected_only_where_the_chip_saturates(tmp_path):
    settings = [variables | {"STANDIN_SOC": DEVICE_NAMES[chip]} for chip, variables, _ in SATURATES]
    command = [sys.executable, "-c", PROGRAM, json.dumps(settings)]
    answers = subprocess.check_output(command, cwd=ROOT, env=StandIn(tmp_path).environment(), text=True)
    assert answers.split() == [str(saturates) for *_, saturates in SATURATES]
