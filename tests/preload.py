"""What the fork server of tool.py imports once, so that no launch pays for it."""

import importlib
import pkgutil
from contextlib import suppress

from mc2_harness import engine, scenes
from mc2_harness.devices.choice import import_torch

import_torch("cpu", "")
importlib.import_module("mc2_harness.torch_compat").import_dynamo()
for package in (engine, scenes):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        with suppress(ModuleNotFoundError):  # some need torch_npu
            importlib.import_module(module.name)
