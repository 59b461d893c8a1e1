"""The steps that start no rank: this tool's packages, and CANN. They import torch only when they run."""

import importlib
import pkgutil
import platform
from dataclasses import replace
from typing import TYPE_CHECKING

from mc2_harness import __version__, results
from mc2_harness.devices.ascend_versions import ascend_versions, custom_operator_folders
from mc2_harness.errors import InputError
from mc2_harness.tools.doctor.causes import SEND_ARCHIVE
from mc2_harness.tools.doctor.checkup import Checkup, Suspect

if TYPE_CHECKING:
    from mc2_harness.op_interface.loading import Operators


def operators_without_cann(checkup: Checkup) -> "Operators":
    return replace(checkup.config, requested_device="cpu").operators


def check_install(checkup: Checkup) -> None:
    versions = checkup.known.versions
    versions |= {"mc2_test": __version__, "python": platform.python_version(), "system": platform.platform()}
    operators = operators_without_cann(checkup)
    versions["torch"] = str(importlib.import_module("torch").__version__)
    for problem in operators.problems.values():
        checkup.add("FAIL", problem, Suspect.INSTALL, "Fix the plug-in, or remove it.")
    # The reports use the packages that a sweep does not load.
    for module in pkgutil.walk_packages(results.__path__, f"{results.__name__}."):
        try:
            importlib.import_module(module.name)
        except ImportError as error:
            checkup.add("FAIL", str(error), Suspect.INSTALL, "Install this tool again with pip.")
            break
    checkup.conclude(f"Python {versions['python']}, torch {versions['torch']}, {len(operators)} operators")


def check_cann(checkup: Checkup) -> None:
    versions = checkup.known.versions
    versions |= ascend_versions()
    try:
        checkup.config.import_torch()
    except InputError as error:
        reason = " ".join(str(error.__cause__).split())
        if isinstance(error.__cause__, ModuleNotFoundError):
            advice = f"Install {error.__cause__.name} with pip. torch_npu must have the version of torch."
        else:
            advice = "Install CANN, and source its set_env.sh. torch_npu must have the version of torch."
        checkup.add("FAIL", f"torch_npu does not load: {reason}", Suspect.INSTALL, advice)
        return
    torch_npu = importlib.import_module("torch_npu")
    versions["torch_npu"] = torch_npu.__version__
    if str(versions["torch"]).split(".")[:2] != torch_npu.__version__.split(".")[:2]:
        what = f"torch_npu {torch_npu.__version__} is not built for torch {versions['torch']}"
        checkup.add("FAIL", what, Suspect.INSTALL, "Install the same version of both.")
    if not versions["cann"]:
        what = "CANN's version was not found, so records will lack it"
        checkup.add("WARN", what, Suspect.TOOL, f"Check ASCEND_HOME_PATH. If it is right: {SEND_ARCHIVE}")
    checkup.known.cards = cards = torch_npu.npu.device_count()
    if not cards:
        advice = (
            "Check the driver with `npu-smi info`, ASCEND_RT_VISIBLE_DEVICES, and access to /dev/davinci*."
        )
        checkup.add("FAIL", "no card is visible", Suspect.INSTALL, advice)
    found = [f"{name} {versions[name] or 'unknown'}" for name in ("torch_npu", "cann", "driver")]
    found += [f"custom operators in {each}" for each in custom_operator_folders() if any(each.glob("*"))]
    checkup.conclude(", ".join(found), is_usable=cards > 0)
