"""Finds what the families know of calls that were seen elsewhere."""

import importlib
import pkgutil
import re
from functools import cache
from importlib.util import find_spec
from types import ModuleType

from mc2_harness.op_interface import SHIPPED_PACKAGE
from mc2_harness.op_interface.loading import load_operators
from mc2_harness.op_interface.seen_calls import CallReader, plain_name


@cache
def seen_modules() -> list[ModuleType]:
    load_operators()
    families = pkgutil.iter_modules(importlib.import_module(SHIPPED_PACKAGE).__path__)
    names = (f"{SHIPPED_PACKAGE}.{family.name}.seen" for family in families if family.ispkg)
    return [importlib.import_module(name) for name in names if find_spec(name)]


def readers() -> list[CallReader]:
    return [reader for module in seen_modules() for reader in module.READERS]


@cache
def reader_named(name: str) -> CallReader | None:
    """It may have `aclnn` in front, and a version or a graph's node number behind."""
    return next((reader for reader in readers() if _stem(name) in map(_stem, reader.names)), None)


def _stem(name: str) -> str:
    return re.sub(r"^aclnn(inner)?|(v\d)?\d*$", "", plain_name(name))


def reader_of_entry(entry: str) -> CallReader | None:
    return next((reader for reader in readers() if entry in reader.entries), None)
