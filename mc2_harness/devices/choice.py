"""Which device a run takes, and what it needs before start-up. Imports no torch until asked to."""

import importlib
import importlib.util
import os
from pathlib import Path

from mc2_harness.errors import InputError

CHIPS = ("910B", "910C", "910D", "310P")
# Models of one chip that differ in their operators.
CHIP_OF_MODEL = {"950PR": "910D", "950DT": "910D"}


def sign_of_ascend(soc: str | None) -> str | None:
    """Why this looks like an Ascend server, where a cpu pass could be mistaken for an NPU pass."""
    signs = {
        "--soc is given": soc is not None,
        "torch_npu is installed": importlib.util.find_spec("torch_npu") is not None,
        "ASCEND_HOME_PATH is set": bool(os.environ.get("ASCEND_HOME_PATH")),
        "/dev/davinci* exists": any(Path("/dev").glob("davinci*")),
    }
    return next((sign for sign, present in signs.items() if present), None)


def chip_called(device_name: str) -> str:
    """The name that testers use for a chip; its own name if we do not know it."""
    if "910_93" in device_name:
        return "910C"
    if "Ascend950" in device_name or "910_95" in device_name:
        return "910D"
    # The bare Ascend910B is a chip of the first generation.
    if "910B" in device_name and not device_name.endswith("910B"):
        return "910B"
    return "310P" if "310P" in device_name else device_name


def model_called(device_name: str) -> str | None:
    return next((model for model in CHIP_OF_MODEL if model in device_name), None)


def import_torch(device: str, reason: str) -> None:
    """Imports what the workers will inherit. `reason` says why the device was chosen."""
    # A torch_npu without CANN would otherwise break the import of torch itself.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    # Threads that spin while they wait make a rank many times slower on a server that others use too.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # With Triton installed, some releases start a compiler's thread on import, which rules out a fork.
    os.environ.setdefault("TORCH_WARM_POOL", "0")
    # Huge pages make a large new tensor several times quicker to fill.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # A process that has computed on several threads cannot fork. Each worker sets its own number.
    importlib.import_module("torch").set_num_threads(1)
    if device == "npu":
        try:
            importlib.import_module("torch_npu")
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise InputError(
                f"the npu device was chosen because {reason}, but torch_npu does not load: {cause}. "
                "Source CANN's set_env.sh, or pass --device cpu."
            ) from error


def configure_hccl(timeout: float) -> None:
    """Sets only what every CANN allows. Before 9.1, MC2 on a 910B forbids HCCL's port ranges."""
    # HCCL gives up, and logs whom it waited for, before the supervisor does.
    os.environ.setdefault("HCCL_EXEC_TIMEOUT", str(min(max(int(timeout * 0.8), 1), 1091)))
