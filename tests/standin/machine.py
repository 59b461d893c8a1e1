"""What a test needs to run a subprocess on a make-believe Ascend server, and to see what it called."""

import json
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest

from tests.standin import build

DEVICE_NAMES = {
    "910B": "Ascend910B3",
    "910C": "Ascend910_9391",
    "910D": "Ascend950DT_9581",
    "310P": "Ascend310P3",
}


@dataclass(frozen=True)
class Fault:
    """Makes an aclnn symbol misbehave, on one rank or all, in every call or in those of one shape."""

    symbol: str
    effect: str | int  # "wrong" (first output element), "missing" (not implemented), or a status to return
    rank: int | None = None
    shape: tuple[int, ...] | None = None  # of the first argument


@dataclass(frozen=True)
class StandIn:
    """A server with 16 cards of one chip. Its call log, plog and messages go under `folder`."""

    folder: Path
    chip: str = "910B"
    faults: tuple[Fault, ...] = ()
    cann: str = "9.2.0"
    packages: bool = False  # whether MindSpeed and cann_ops_transformer are installed

    def environment(self, *, with_cann=True):
        """The whole environment of a subprocess. Skips the test on a machine with no compiler."""
        for tool in build.TOOLS:
            if not shutil.which(tool):
                pytest.skip(f"the stand-in CANN libraries need {tool}")
        self.folder.mkdir(parents=True, exist_ok=True)
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("ASCEND", "HCCL"))
        }
        home = build.cann_home(self.cann)
        packages = [build.HERE / "packages"] if self.packages else []
        cann = {
            "ASCEND_HOME_PATH": str(home),
            "ASCEND_OPP_PATH": str(home / "opp"),
            "LD_LIBRARY_PATH": _prepended("LD_LIBRARY_PATH", home / "lib64"),
        }
        return {
            **inherited,
            **(cann if with_cann else {}),
            "PYTHONPATH": _prepended("PYTHONPATH", build.HERE / "site", build.wheel(), *packages),
            "OPENBLAS_NUM_THREADS": "1",
            "ASCEND_PROCESS_LOG_PATH": str(self.folder / "log"),
            "STANDIN_FOLDER": str(self.folder),
            "STANDIN_SOC": DEVICE_NAMES[self.chip],
            "STANDIN_CANN": self.cann,
            "STANDIN_FAULTS": json.dumps([asdict(fault) for fault in self.faults]),
        }

    def calls(self, *symbols, rank=0):
        """The rank's calls of these symbols (or of all), in order, as {"symbol", "time", each argument}.

        A tensor is {"dtype", "shape", "strides", "format"}, or None when absent.
        """
        log = self.folder / f"calls-{rank}.jsonl"
        calls = map(json.loads, log.read_text().splitlines() if log.exists() else [])
        return [call for call in calls if not symbols or call["symbol"] in symbols]


def _prepended(variable, *folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))
