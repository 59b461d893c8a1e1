"""The stand-in itself: the tests of the npu device are only as good as it is."""

import subprocess
import sys
from pathlib import Path

from tests.standin.machine import StandIn

HERE = Path(__file__).parent


def test_operators_and_collectives_agree_with_torch_and_others_fail_by_name(tmp_path):
    command = [sys.executable, HERE / "exercise.py", tmp_path / "store"]
    done = subprocess.run(
        command, env=StandIn(tmp_path).environment(), capture_output=True, text=True, timeout=120
    )

    assert done.returncode == 0, done.stderr
    assert done.stdout.count("the stand-in does not implement aclnnSin") == 2
    plogs = list(tmp_path.glob("log/debug/plog/*.log"))
    assert ["errno[561003] OpName:[aclnnSin]" in plog.read_text() for plog in plogs] == [True, True]
