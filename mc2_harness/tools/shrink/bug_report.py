"""Writes the smallest failing case as a workbook of one row, and as a script that stands alone."""

import pprint
import subprocess
import sys
from itertools import count
from pathlib import Path
from typing import Any

import torch

from mc2_harness.cases.case import Case
from mc2_harness.cases.names import folder_name
from mc2_harness.cases.writer import write_workbook
from mc2_harness.devices.entries import npu_module_of
from mc2_harness.engine.config import RunConfig
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import layout_of
from mc2_harness.op_interface.points import label_of
from mc2_harness.results.files import printable, replace_file, writing
from mc2_harness.results.record import Result

_TEMPLATE = Path(__file__).with_name("replay.py")
_BLANK_CASE = "CASE: dict[str, Any] = {}"


def describe(operator: Operator, result: Result) -> str:
    finding = ": ".join(filter(None, (result.status.value, result.fault, result.message)))
    label = label_of(type(operator), operator.point())
    return printable(f"{label} on {layout_of(operator).size} rank(s)  {finding}")


def new_folder(out: Path, case_name: str) -> Path:
    first = out / "shrunk" / folder_name(case_name)
    with writing(first):
        names = (first.with_name(f"{first.name}~{number}") if number > 1 else first for number in count(1))
        folder = next(name for name in names if not name.exists())
        folder.mkdir(parents=True)
    return folder


def write_row(folder: Path, operator: Operator, row: Case) -> Path:
    given = row.cells | row.overrides
    cells: dict[str, object] = {name: given.get(name) for name in type(operator).model_fields}
    cells |= {"case_name": row.name, "world_size": operator.ranks}
    # --ep and --tp may have replaced these.
    cells |= operator.model_dump(include={"ep_size", "tp_size", "ep_ranks_list", "tp_ranks_list"})
    path = folder / f"{operator.name}.xlsx"
    write_workbook(path, {"Sheet1": [cells]}, type(operator))
    return path


def write_script(folder: Path, operator: Operator, failure: Result, config: RunConfig) -> Path:
    """The ranks' recordings are in the folder already."""
    steps = torch.load(folder / "rank0.pt", weights_only=True)["steps"]
    layout, called = layout_of(operator), {step["on"].get("kernel") for step in steps}
    case = {
        "ranks": layout.size,
        "world": [list(range(operator.ranks))],
        "ep": list(map(list, layout.ep)),
        "tp": list(map(list, layout.tp)),
        "device": config.device,
        "kernels": str(config.kernels.resolve()) if config.kernels else None,
        "modules": {name: npu_module_of(name) for name in called if name},
        "timeout": config.timeout,
    }
    heading = [
        f"{operator.name} on {layout.size} rank(s) of the {config.device} device",
        "",
        ": ".join(filter(None, (failure.status.value, failure.fault, failure.message))),
        "",
        "Rank 0 calls:",
        *(f"    {call}" for call in dict.fromkeys(map(_spelled_call, steps))),
    ]
    comment = "".join(f"# {printable(' '.join(line.splitlines()))}".rstrip() + "\n" for line in heading)
    body = _TEMPLATE.read_text("utf-8").replace(
        _BLANK_CASE, f"CASE = {pprint.pformat(case, sort_dicts=False)}"
    )
    path = folder / "reproduce.py"
    replace_file(path, (comment + body).encode())
    return path


def reproduces(script: Path) -> bool:
    return subprocess.run([sys.executable, script], capture_output=True, check=False).returncode == 1


def _spelled_call(step: dict[str, Any]) -> str:
    keywords = [f"{name}={_spelled(node)}" for name, node in step["keywords"].items()]
    name = ".".join(filter(None, (step["on"].get("kernel", "<a result>"), step["method"])))
    return f"{name}({', '.join([*map(_spelled, step['args']), *keywords])})"


def _spelled(node: object) -> str:
    if isinstance(node, list | tuple):
        return f"[{', '.join(map(_spelled, node))}]"
    if not isinstance(node, dict):
        return repr(node)
    if "memory" in node:
        shape, strides, _ = node["view"]
        transposed = len(shape) > 1 and strides[-2] < strides[-1]
        return f"<{'transposed ' * transposed}{node['dtype'].removeprefix('torch.')} {list(shape)}>"
    if "dtype" in node:
        return str(node["dtype"])
    return next((f"<{node[kind]} {kind}>" for kind in ("hcom", "group") if kind in node), "<a result>")
