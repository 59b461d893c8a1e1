"""The table of operators. A module called aclnn_*.py in this package adds its own with `register`."""

import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from mc2_harness.op_interface.operator import Operator, Operators

_Class = TypeVar("_Class", bound=type[Operator])
_operators: dict[str, type[Operator]] = {}


def register(name: str) -> Callable[[_Class], _Class]:
    """`name` is that of the aclnn symbol, and of the operator's workbook."""

    def add(operator: _Class) -> _Class:
        if name in _operators:
            raise ValueError(f"{name} is registered twice")
        operator.name = name
        _operators[name] = operator
        return operator

    return add


def operators() -> Operators:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.ispkg or module.name.startswith("aclnn_"):
            importlib.import_module(f"{__package__}.{module.name}")
    return dict(sorted(_operators.items()))
