"""Finds the mistakes in a plug-in's class when it is loaded."""

import inspect
import re
from collections.abc import Iterator

from mc2_harness.cases.columns import ColumnError, Columns
from mc2_harness.devices.choice import CHIPS
from mc2_harness.errors import did_you_mean
from mc2_harness.op_interface.mistakes import OperatorError, blaming
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.points import WORLD_SIZES, cells_of, legal, modest_point
from mc2_harness.op_interface.space import Example
from mc2_harness.op_interface.tracing import traits_of

_HOOKS = (
    "inputs",
    "golden",
    "fused",
    "check",
    "prepare",
    "pairs",
    "buffer_bytes",
    "runs_on",
    "warnings",
    "point",
)


def first_mistake(op: type, name: str) -> str | None:
    """A line that starts with the name of the class."""
    if not issubclass(op, Operator):
        return f"{op.__name__} does not inherit mc2_harness.Operator"
    if not re.fullmatch(r"\w[\w-]*", name):
        return f"{op.__name__} is registered as {name!r}, but a name has only letters, digits, _ and -"
    try:
        with blaming(op, "__class__"):
            for part in (_in_hooks, _in_fields, _in_examples):
                if mistake := next(part(op), None):
                    return f"{op.__name__} {mistake}"
            _try_a_case(op)
    except ColumnError as error:
        return str(error).replace(".__class__", "") if isinstance(error, OperatorError) else None
    return None


def _in_hooks(op: type[Operator]) -> Iterator[str]:
    for hook in sorted(op.__abstractmethods__):
        yield f"has no method {hook}({', '.join(_parameters(hook))})"
    for hook in _HOOKS:
        try:
            inspect.signature(getattr(op, hook)).bind(*_parameters(hook))
        except TypeError:
            yield f"must define {hook} as {hook}({', '.join(_parameters(hook))})"


def _parameters(hook: str) -> list[str]:
    return list(inspect.signature(getattr(Operator, hook)).parameters)


def _in_fields(op: type[Operator]) -> Iterator[str]:
    for name in (name for base in op.__mro__ for name in vars(base).get("__reserved_fields__", ())):
        yield f"has a field called {name}, which is a reserved name: rename it, or mark it as a ClassVar"
    has_own_cells = inspect.unwrap(op.cells).__qualname__ != Operator.cells.__qualname__
    for name, field in op.model_fields.items():
        if name != name.lower():
            yield f"has a field called {name}, but columns are read in lower case: call it {name.lower()}"
        if field.is_required() and not (has_own_cells or name in op.sizes or name in Columns.model_fields):
            yield f"has no value for its field {name}: give it size(), choice() or a default"
    for name, size in op.sizes.items():
        if size.multiple < 1 or not 0 <= size.low <= size.most(1):
            yield f"has a size {name} whose limits allow no value"
    for name in (name for name, values in op.options.items() if not values):
        yield f"has a choice {name} with no value"
    for chip in op.chips.keys() - CHIPS:
        yield f"names an unknown chip, {chip!r}. The chips are {', '.join(CHIPS)}"
    if isinstance(op.opaque_outputs, str):
        yield f"must give opaque_outputs as a tuple, such as ({op.opaque_outputs!r},)"


def _in_examples(op: type[Operator]) -> Iterator[str]:
    parameters = [*op.sizes, *op.options, "ranks"]
    for sheet in ("examples", "models", "illegal"):
        examples = getattr(op, sheet)
        if isinstance(examples, Example) or not all(isinstance(each, Example) for each in examples):
            yield f"must give {sheet} as a tuple of Example objects"
        for example in examples:
            for keys, known in ((example.point, parameters), (example.cells or {}, list(op.model_fields))):
                for key in (key for key in keys if key not in known):
                    hint = did_you_mean(key, known) or f" The keys are {', '.join(known)}."
                    yield f"has an unknown key {key!r} in its example {example.label!r}.{hint}"


def _try_a_case(op: type[Operator]) -> None:
    """Raises OperatorError if a hook fails on a plain case."""
    ranks = WORLD_SIZES[0]
    if operator := legal(op, cells_of(op, modest_point(op, ranks)), ranks):
        with blaming(op, "point"):
            list(operator.warnings())
        traits_of(operator)
