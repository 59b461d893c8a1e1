"""Does the kernel refuse an illegal case?"""

import os
from dataclasses import replace
from pathlib import Path

from mc2_harness.engine.scene import Scene


def _log_errors_at_once(out: Path) -> None:
    """Makes an error appear in the call that caused it, and reach the log files."""
    os.environ.setdefault("ASCEND_PROCESS_LOG_PATH", str((out / "log").absolute()))
    os.environ.setdefault("ASCEND_LAUNCH_BLOCKING", "1")
    os.environ.setdefault("ASCEND_LOG_SYNC_SAVE", "1")
    os.environ["ASCEND_SLOG_PRINT_TO_STDOUT"] = "0"


_EAGER = Scene(
    "dfx",
    f"{__name__}.ranks:DfxRunner",
    f"{__name__}.leader:DfxSweep",
    purpose="dfx",
    settings=("kernels", "subgroups"),
    set_npu_environment=_log_errors_at_once,
    checks_cells=False,
)

SCENES = [_EAGER, replace(_EAGER, name="dfx_graph", graph=True)]
