"""Test harness for Ascend MC2 operators. These are all of its public names: see docs/python.md."""

import importlib
from typing import TYPE_CHECKING

__version__ = "1.0.0"

# Most of them need torch, which the command line imports only once it has chosen the device.
_MODULES = {
    "ColumnError": "cases.columns",
    "Example": "op_interface.space",
    "Operator": "op_interface.operator",
    "Pairs": "op_interface.pairs",
    "addend": "op_interface.inputs",
    "capture": "captures.capturing",
    "choice": "op_interface.parameters",
    "data": "op_interface.inputs",
    "factor": "op_interface.inputs",
    "given": "op_interface.inputs",
    "left": "op_interface.inputs",
    "process_group": "devices.groups",
    "register": "op_interface.loading",
    "right": "op_interface.inputs",
    "run": "tools.python_run.function",
    "size": "op_interface.parameters",
}

if TYPE_CHECKING:
    from mc2_harness.captures.capturing import capture as capture
    from mc2_harness.cases.columns import ColumnError as ColumnError
    from mc2_harness.devices.groups import process_group as process_group
    from mc2_harness.op_interface.inputs import addend as addend
    from mc2_harness.op_interface.inputs import data as data
    from mc2_harness.op_interface.inputs import factor as factor
    from mc2_harness.op_interface.inputs import given as given
    from mc2_harness.op_interface.inputs import left as left
    from mc2_harness.op_interface.inputs import right as right
    from mc2_harness.op_interface.loading import register as register
    from mc2_harness.op_interface.operator import Operator as Operator
    from mc2_harness.op_interface.pairs import Pairs as Pairs
    from mc2_harness.op_interface.parameters import choice as choice
    from mc2_harness.op_interface.parameters import size as size
    from mc2_harness.op_interface.space import Example as Example
    from mc2_harness.tools.python_run.function import run as run
else:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"mc2_harness has no {name}. Its names are {', '.join(_MODULES)}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
