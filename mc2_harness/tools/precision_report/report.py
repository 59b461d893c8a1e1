"""The offline precision-2.0 report on what the mc2_save scenes left in a bin_path. It starts no ranks."""

import io
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import torch
from openpyxl import Workbook
from torch import Tensor

from mc2_harness.cases.names import folder_name
from mc2_harness.errors import InputError
from mc2_harness.results.files import printable, replace_file
from mc2_harness.scenes.saved import manifest
from mc2_harness.scenes.saved.case_list import CASE_LIST, listed_cases
from mc2_harness.scenes.saved.manifest import BadFile, Manifest, read_tensor
from mc2_harness.verdict import standards
from mc2_harness.verdict.standards import RELATIVE_MEASURES, Ratio

_FUSED = "output.bin"


@dataclass(frozen=True)
class Finding:
    case_name: str
    rank: int
    output: str
    verdict: str
    """PASS, WARNING (which passes too) or ERROR."""
    reason: str = ""
    ratios: Sequence[Ratio] = field(default_factory=list)
    device: str = ""
    """Empty for the established tool's files, which do not say."""


def examine(data_path: Path, chosen: Sequence[str], threads: int) -> list[Finding]:
    """The chosen cases, or else all that MC2.csv lists or that have saved outputs."""
    listed: dict[str, list[torch.dtype]] = {}
    for path in (data_path / CASE_LIST, data_path.resolve().with_name(CASE_LIST)):
        listed |= listed_cases(path) if path.is_file() else {}
    folders = {folder_name(name) for name in listed}
    unlisted = {path.parents[2].name for path in data_path.glob(f"*/output/*/{_FUSED}")}
    unlisted |= {
        path.parents[1].name for path in data_path.glob("*/output/0") if manifest.lists(path, "fused")
    }
    paths = {name: data_path / folder_name(name) for name in chosen or listed}
    paths |= {} if chosen else {name: data_path / name for name in sorted(unlisted - folders)}
    if not paths:
        raise InputError(f"{data_path} holds no saved outputs: run the one_hccl_mc2_save_npu scene first")
    with ThreadPoolExecutor(threads) as pool:
        cases = pool.map(lambda name: list(_examine_case(name, paths[name], listed.get(name, []))), paths)
        return [finding for findings in cases for finding in findings]


def write_report(findings: Sequence[Finding], path: Path) -> None:
    book = Workbook()
    sheet = book.worksheets[0]
    sheet.title, sheet.freeze_panes = "MC2", "B2"
    figures = [f"{measure} ({of})" for measure in RELATIVE_MEASURES for of in ("fused", "cascade", "ratio")]
    sheet.append(["case_name", "rank", "output", "device", "result", "reason", *figures])
    for each in findings:
        numbers = [number for ratio in each.ratios for number in (ratio.actual, ratio.cascade, ratio.value)]
        sheet.append(
            [
                printable(each.case_name),
                each.rank,
                printable(each.output),
                printable(each.device),
                each.verdict,
                printable(each.reason),
                *numbers,
            ]
        )
    for cell in chain.from_iterable(sheet.rows):
        if isinstance(cell.value, str):
            cell.data_type = "s"  # never a formula
    content = io.BytesIO()
    book.save(content)
    replace_file(path, content.getvalue())


def _examine_case(name: str, path: Path, dtypes: Sequence[torch.dtype]) -> Iterator[Finding]:
    try:
        identity = (
            Manifest.read(path / "output" / "0").one("case")
            if any(path.glob(f"output/*/{manifest.NAME}"))
            else None
        )
        if identity is None and not dtypes:
            raise BadFile(f"{path} has no {manifest.NAME}, and {CASE_LIST} does not give its dtype")
        ranks = identity.numbers("world_size")[0] if identity else len(dtypes)
    except BadFile as error:
        yield Finding(name, 0, "", "ERROR", str(error))
        return
    for rank in range(ranks):
        folder = path / "output" / str(rank)
        try:
            outputs = _ours(folder, identity) if identity else _established(folder, dtypes[rank])
            for output, device, tensors in outputs:
                yield replace(_finding(name, rank, output, *tensors), device=device)
        except BadFile as error:
            yield Finding(name, rank, "", "ERROR", str(error))


_Read = Iterator[tuple[str, str, tuple[Tensor, Tensor, Tensor, bool]]]


def _ours(folder: Path, identity: manifest.Line) -> _Read:
    recorded = Manifest.read(folder)
    fused, cascade, reference = (
        {line["name"]: line for line in recorded.all(kind)} for kind in ("fused", "cascade", "reference")
    )
    if (
        recorded.one("case") != identity
        or not fused
        or not fused.keys() == cascade.keys() == reference.keys()
    ):
        raise BadFile(f"{folder} is stale or incomplete: run the one_hccl_mc2_save_npu scene again")
    for name, line in fused.items():
        is_copy = reference[name]["copy"] == "1"
        yield (
            name,
            line["device"],
            (recorded.load(line), recorded.load(cascade[name]), recorded.load(reference[name]), is_copy),
        )


def _established(folder: Path, dtype: torch.dtype) -> _Read:
    cascade = read_tensor(folder / "output_hccl.bin", dtype)
    path = folder / "output_cpu.bin"
    # Some references have the output dtype, and nothing here names the operator.
    is_narrow = path.is_file() and path.stat().st_size == cascade.nbytes
    reference = read_tensor(path, dtype if is_narrow else torch.float32, cascade.shape)
    if standards.are_unrelated(cascade, reference):
        raise BadFile(f"output_hccl.bin and {path} do not come from the same inputs")
    yield "output", "", (read_tensor(folder / _FUSED, dtype, cascade.shape), cascade, reference, False)


def _finding(
    name: str, rank: int, output: str, actual: Tensor, cascade: Tensor, reference: Tensor, is_copy: bool
) -> Finding:
    truth = cascade if is_copy else reference
    objection = standards.objection(
        "precision-2.0", actual=actual, cascade=cascade, truth=truth, established_rule="A", copied=is_copy
    )
    is_measured = not is_copy and actual.is_floating_point()
    ratios = standards.precision_2_ratios(actual=actual, cascade=cascade, truth=truth) if is_measured else []
    verdict = "ERROR" if objection else "WARNING" if any(ratio.value > 1 for ratio in ratios) else "PASS"
    return Finding(name, rank, output, verdict, objection or "", ratios)
