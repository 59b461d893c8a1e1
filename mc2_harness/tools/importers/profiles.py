"""The distinct MC2 calls of a profiler's kernel_details.csv or op_summary*.csv."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations, islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

from mc2_harness.cases.text_files import read_table
from mc2_harness.errors import InputError
from mc2_harness.op_interface.call_readers import reader_named
from mc2_harness.op_interface.seen_calls import (
    CallReader,
    NoRow,
    Row,
    SeenCall,
    SeenTensor,
    plain_dtype,
    plain_name,
)
from mc2_harness.op_interface.tracing import first_output
from mc2_harness.tools.importers.imported import Imported, checked, row_of

ABOUT = "a profile shows no values, so the cases draw their own data"
_COLUMNS = {
    "name": ("name", "opname", "kernelname"),
    "type": ("type", "optype"),
    "core": ("acceleratorcore", "tasktype"),
    "device": ("deviceid",),
    **{
        f"{side}_{part}": tuple(side + spelling for spelling in spellings)
        for side in ("input", "output")
        for part, spellings in (
            ("shapes", ("shapes", "shape")),
            ("dtypes", ("datatypes", "datatype", "dtypes")),
            ("formats", ("formats", "format")),
        )
    },
}
_DURATION = re.compile("(?:task)?duration([num]?s)?")
_MICROSECONDS = {None: 1, "ns": 1e-3, "us": 1, "s": 1, "ms": 1e3}  # µs loses its first letter.
# A fused kernel has a twin on the AI CPU, and its collective may have a row too. Neither is its time.
_OTHER_CORES = ("aicpu", "hccl", "communication")
_OTHER_NAMES = re.compile("aicpu|^hcom|^hccl")
_LIKE_MC2 = re.compile("allreduce|allgather|reducescatter|alltoall|distribute|dispatch|engram|toffn|ffnto")
_NOT_GIVEN = ("", "N/A", "NULL", "DT_UNDEFINED", "UNDEFINED")
_MOST_PLACINGS = 500


class _Kind(NamedTuple):
    """Calls that look the same."""

    name: str
    inputs: tuple[str, str, str]
    outputs: tuple[str, str, str]


@dataclass
class _Calls:
    """Those that give the same row."""

    case: Imported
    times: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """By card."""

    def counted(self) -> Imported:
        """The first call may take seconds, so it takes the median. The slowest card counts."""
        timed = [[time for time in each if math.isfinite(time)] for each in self.times.values()]
        if untimed := sum(map(len, self.times.values())) - sum(map(len, timed)):
            self.case.notes.append(f"{untimed} of its calls have no readable time")
        self.case.calls = max(map(len, self.times.values()))
        self.case.microseconds = max((median(each) for each in timed if each), default=0)
        return self.case


def profiled_calls(path: Path, world_size: int | None) -> list[Imported]:
    kernels, others = defaultdict[_Kind, list[tuple[str, float]]](list), dict[_Kind, None]()
    for task, microseconds in _tasks(path):
        if name := _operator_name(task):
            kind = _Kind(name, _side(task, "input"), _side(task, "output"))
            if plain_name(task["core"]) in _OTHER_CORES or _OTHER_NAMES.search(plain_name(task["name"])):
                others[kind] = None
            else:
                kernels[kind].append((task["device"], microseconds))
    found, earlier = dict[object, _Calls](), dict[object, object]()
    for kind, times in kernels.items():
        try:
            case = Imported(_label(kind), *_row(kind, world_size, earlier))
        except NoRow as reason:
            case = _left_out(kind, str(reason))
        calls = found.setdefault(repr(case.row) if case.row else kind, _Calls(case))
        calls.case.notes = list(dict.fromkeys([*calls.case.notes, *case.notes]))
        for device, microseconds in times:
            calls.times[device].append(microseconds)
    labels = set(map(_label, kernels))
    alone = [kind for kind in others if reader_named(kind.name) and _label(kind) not in {"", *labels}]
    if not (found or alone):
        raise InputError(f"{path} holds no call of an MC2 operator")
    only_twin = "the profile has its task on the AI CPU, but not its kernel"
    return [*(calls.counted() for calls in found.values()), *(_left_out(kind, only_twin) for kind in alone)]


def _side(task: Mapping[str, str], side: str) -> tuple[str, str, str]:
    return task[f"{side}_shapes"], task[f"{side}_dtypes"], task[f"{side}_formats"]


def _left_out(kind: _Kind, reason: str) -> Imported:
    return Imported(f"{kind.name} {_label(kind)}".strip(), None, [reason])


def _tasks(path: Path) -> Iterator[tuple[dict[str, str], float]]:
    table = read_table(path, lambda line: "duration" in line.lower())
    top = next(
        (line for line, cells in enumerate(table) if any(map(_DURATION.fullmatch, map(plain_name, cells)))),
        None,
    )
    if top is None:
        raise InputError(
            f"{path} has no column Duration(us): give a profiler's kernel_details or op_summary file"
        )
    headers = list(map(plain_name, table[top]))
    duration = next(filter(None, map(_DURATION.fullmatch, headers)))
    for cells in table[top + 1 :]:
        named = {header: cell.strip().strip('"') for header, cell in zip(headers, cells, strict=False)}
        task = {ours: next(filter(None, map(named.get, theirs)), "") for ours, theirs in _COLUMNS.items()}
        microseconds = math.nan
        with suppress(ValueError):
            microseconds = float(named.get(duration[0], "")) * _MICROSECONDS[duration[1]]
        yield task, microseconds


def _operator_name(task: Mapping[str, str]) -> str | None:
    """None for a task that is not of an MC2 operator. Without a type, the name has it between underscores."""
    words = [task["type"]] if task["type"] not in _NOT_GIVEN else re.split("[_/]", task["name"])[::-1]
    known = [word for word in words if reader_named(word)]
    return next(iter(known or [word for word in words if _LIKE_MC2.search(plain_name(word))]), None)


def _label(kind: _Kind) -> str:
    shapes = [re.findall(r"\d+", shape) for shape in kind.inputs[0].split(";")[:2]]
    dtype = plain_dtype(kind.inputs[1].partition(";")[0].strip())
    return "_".join([dtype, *map("x".join, shapes)]) if shapes[0] else ""


def _row(kind: _Kind, world_size: int | None, earlier: dict[object, object]) -> tuple[Row, list[str]]:
    if not (reader := reader_named(kind.name)):
        raise NoRow("its calls cannot be imported")
    inputs, outputs = _tensors(*kind.inputs), _tensors(*kind.outputs)
    if not any(inputs):
        raise NoRow("the profile has no shapes: record it with ProfilerLevel.Level1 or above")
    named_outputs = {name: each for name, each in zip(reader.outputs, outputs, strict=False) if each}
    found, reasons = [], []
    for names in islice(_placings(reader, inputs), _MOST_PLACINGS):
        tensors = {name: each for name, each in zip(names, inputs, strict=False) if each}
        call = SeenCall(kind.name, tensors, None, world_size, named_outputs, earlier)
        try:
            found.append((row_of(reader, call), call))
        except NoRow as reason:
            reasons.append(reason)
            continue
        if not call.unread(call.tensors):
            break
    if not found:
        raise reasons[0]
    row, call = min(found, key=lambda each: len(each[1].unread(each[1].tensors)))
    if reasons or call is not found[0][1]:
        call.note(
            f"assumed that its inputs are {', '.join(call.tensors)}: the profile marks no input as absent"
        )
    if shown := call.outputs.get("y"):
        own = first_output(checked(row))
        if shown.dtype != own.format.name:
            call.note(f"dropped the output's dtype, {shown.dtype}: the case gives {own.format.name}")
        if shown.shape[-1:] != own.shape[-1:] or math.prod(shown.shape) != math.prod(own.shape):
            call.note(f"dropped the output's shape, {list(shown.shape)}: the case gives {list(own.shape)}")
    return row, call.notes + [f"dropped {name}" for name in call.unread(call.tensors)]


def _placings(reader: CallReader, inputs: Sequence[SeenTensor | None]) -> Iterator[Sequence[str]]:
    """Names for the inputs. Some releases leave a slot empty for an absent input, and some leave it out."""
    names = (*reader.inputs, *(f"input {number + 1}" for number in range(len(reader.inputs), len(inputs))))
    yield names
    if all(inputs) and len(inputs) > 2:
        yield from ((*names[:2], *rest) for rest in islice(combinations(names[2:], len(inputs) - 2), 1, None))


def _tensors(shapes: str, dtypes: str, formats: str) -> list[SeenTensor | None]:
    lists = [[entry.strip() for entry in text.split(";")] for text in (shapes, dtypes, formats)]
    tensors: list[SeenTensor | None] = []
    for place, text in enumerate(lists[0]):
        dtype, layout = (next(iter(entries[place:]), "") for entries in lists[1:])
        shape = tuple(map(int, re.findall(r"-?\d{1,18}", text)))
        if min(shape, default=0) < 0:
            raise NoRow(f"a shape is dynamic: {text}")
        if (is_nz := "NZ" in layout.upper()) and len(shape) >= 4:
            *batch, column_tiles, row_tiles, height, width = shape
            shape = (*batch, row_tiles * height, column_tiles * width)
        is_given = shape and dtype.upper() not in _NOT_GIVEN and (shape != (0,))
        tensors.append(SeenTensor(shape, plain_dtype(dtype), nz=is_nz) if is_given else None)
    return tensors
