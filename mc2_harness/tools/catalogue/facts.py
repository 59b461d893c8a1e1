"""Describes the operators from their declarations, for `mc2-test ops` and the manual."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from mc2_harness.cases.columns import DTYPES, ColumnInfo
from mc2_harness.devices.cpu_kernels.library import kernels
from mc2_harness.op_interface.extras import class_extras_of, entries_of
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.space import Size


def summary(op: type[Operator]) -> str:
    return " ".join(
        (next(filter(None, (base.__doc__ for base in op.__mro__[: op.__mro__.index(Operator)])), "")).split()
    )


def facts(op: type[Operator]) -> dict[str, str]:
    extras = class_extras_of(op)
    return {
        **({"Other names": _listed(extras.other_names)} if extras.other_names else {}),
        "Entry": _listed([op.entry or "the kernels that its `fused` calls", *extras.other_entries]),
        "Chips": "; ".join(f"{chip} on {_spans(ranks)} ranks" for chip, ranks in op.chips.items()) or "any",
        "Sizes": "; ".join(f"{name} {_limits(size)}" for name, size in op.sizes.items()),
        **({"Limits": "; ".join(map(str, extras.limits))} if extras.limits else {}),
        "Options": "; ".join(f"{name}: {_listed(values)}" for name, values in op.options.items()) or "none",
    }


def when_empty(column: ColumnInfo) -> str:
    return "required" if column.required else column.default_text or "optional"


def meaning(column: ColumnInfo) -> str:
    is_telling = column.choices not in ((), ("0", "1"), DTYPES)
    return column.description + (f" One of {_listed(column.choices)}." if is_telling else "")


def _listed(values: Iterable[object]) -> str:
    return ", ".join(str(int(value) if isinstance(value, bool) else value) for value in values)


def _spans(numbers: Sequence[int]) -> str:
    """Such as "2 to 8, 16"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0]))
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else _listed(run) for run in runs)


def _limits(size: Size) -> str:
    return ", ".join(
        [
            f"from {size.low}" if size.high == Size().high else f"{size.low} to {size.high}",
            *[f"a multiple of {size.multiple}"] * (size.multiple > 1),
            *["divisible by the ranks"] * size.divides_by_ranks,
        ]
    )


def signatures(op: type[Operator]) -> Iterator[str]:
    """Of its cpu kernels, which take what torch_npu's take. A --kernels file needs them."""
    for entry in sorted(entries_of([op]) & set(kernels())):
        parameters = inspect.signature(kernels()[entry]).parameters.values()
        yield f"{entry}{inspect.Signature([each.replace(annotation=each.empty) for each in parameters])}"
