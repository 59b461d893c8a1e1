"""ATK's JSON cases, as CANN's operators keep them under tests/st."""

import re
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from mc2_harness.cases.values import integer, shape, value_range
from mc2_harness.op_interface.call_readers import reader_named
from mc2_harness.op_interface.seen_calls import NoRow, SeenCall, SeenTensor, plain_dtype, plain_name
from mc2_harness.tools.importers.imported import Imported, row_of

ABOUT = "the file's standard is not carried over: the default verdict or --standard judges the cases"
# The executors ignore these, or they have only one legal value.
_FILLERS = {"id", "group", "groupep", "grouptp", "worldsize", "streammode"}
_KNOWN_KEYS = re.compile(r"id|name|aclnn_name|inputs|standard|\w*api_type")
_DEVIATIONS = 3


def atk_cases(cases: Sequence[Any], world_size: int | None) -> Iterator[Imported]:
    for place, case in enumerate(cases):
        label = f"id{case.get('id', place) if isinstance(case, Mapping) else place}"
        try:
            yield _imported(label, case, place, world_size)
        except NoRow as reason:
            yield Imported(label, None, [str(reason)])
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            yield Imported(
                label,
                None,
                [f"it is not a case of ATK, whose inputs have a name, a type and range_values: {error}"],
            )


def _imported(label: str, case: Mapping[str, Any], place: int, world_size: int | None) -> Imported:
    name = case.get("aclnn_name") or case["name"]
    if not (reader := reader_named(name)):
        raise NoRow(f"cases of {name} cannot be imported")
    call, remarks = SeenCall(name, {}, {"id": integer(case.get("id", place))}, world_size), {}
    for entry in case["inputs"]:
        if isinstance(entry, list):
            call.settle(**{each["name"]: [item["range_values"] for item in entry] for each in entry[:1]})
        elif entry["type"] != "tensor":
            value = entry["range_values"]
            call.settle(**{entry["name"]: value[0] if isinstance(value, list) and len(value) == 1 else value})
        elif entry.get("shape"):
            call.tensors[entry["name"]], remarks[entry["name"]] = _tensor(entry)
    reader.from_atk(call)
    row = row_of(reader, call)
    if graph_type := call.setting("graph_type"):
        row.cells["graph_type"] = graph_type
    for remark in dict.fromkeys(each for found in remarks.values() for each in found):
        used = [key for key in remarks if remark in remarks[key] and call.get(key)]
        call.notes += [f"{remark} of {', '.join(used)}"] if used else []
    call.notes += [f"dropped {key}" for key in call.unread(call.tensors)]
    for key in call.unread(call.settings):
        if plain_name(key) not in _FILLERS and (value := call.setting(key)) not in (None, 0, -1, "", "sum"):
            call.note(f"dropped {key}={value}")
    call.notes += [
        f"dropped {key}" for key, value in case.items() if value and not _KNOWN_KEYS.fullmatch(key)
    ]
    return Imported(label, row, call.notes)


def _tensor(entry: Mapping[str, Any]) -> tuple[SeenTensor, list[str]]:
    """With what is lost of its values."""
    values, remarks = (
        entry.get("range_values"),
        ["dropped the outlier_values"] * bool(entry.get("outlier_values")),
    )
    if isinstance(values, Mapping):
        mean, deviation = (fmean(_listed(values[key])) for key in ("mean", "std"))
        values = [round(mean + sign * _DEVIATIONS * deviation, 12) for sign in (-1, 1)]
        remarks.append(
            f"used uniform data within {_DEVIATIONS} standard deviations in place of the normal distribution"
        )
    bounds = None if values is None else value_range([_listed(values)[0], _listed(values)[-1]])
    return SeenTensor(shape(entry["shape"]), plain_dtype(entry["dtype"]), bounds), remarks


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
