"""Judges a folder that the established tool wrote. Its inputs are not all saved as the kernel took them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mc2_harness.golden.values import Outputs, Value
from mc2_harness.golden.views import EVERYTHING, Chosen
from mc2_harness.op_interface.extras import extras_of
from mc2_harness.results.record import Result, Status
from mc2_harness.results.wording import name_ranks
from mc2_harness.scenes.saved import manifest
from mc2_harness.scenes.saved.agreement import together
from mc2_harness.scenes.saved.folder import CaseFolder
from mc2_harness.scenes.saved.manifest import BadFile, read_tensor
from mc2_harness.scenes.saved.reference import reference_format
from mc2_harness.verdict import standards
from mc2_harness.verdict.rank_case import RankCase

# The files whose presence shows that it meant to save a lesser output.
_WITNESSES = {"program": ("program", "cascade"), "fused": ("fused",)}


def judge_without_manifest(folder: CaseFolder, versions: Sequence[str], standard: str) -> Result:
    case = folder.case
    expected = _expected_forms(case)
    main = next(iter(expected))
    present = [each for each in versions if case.group.anyone(folder.file_of(each, main).exists())]
    objections = []
    with together(case.group):
        if not present:
            raise BadFile(
                f"{folder.path} holds no {manifest.NAME} and no result: run the aclnn_golden scene first"
            )
        if any(folder.outputs.with_name(str(case.group.size)).glob("*.bin")):
            raise BadFile(
                f"{folder.path} holds the results of more than {case.group.size} ranks: see --world_size"
            )
        for version in present:
            for name, value in expected.items():
                # That tool does not save every output in every scene.
                if name == main or any(folder.file_of(each, name).exists() for each in _WITNESSES[version]):
                    objections.append(_objection(folder, version, name, value, standard))
    by_rank = case.group.share(next(filter(None, objections), None))
    notes = [
        f"{folder.path} has no {manifest.NAME}, so the {standard} standard judged it by its saved reference"
    ]
    if wrong := [rank for rank, objection in enumerate(by_rank) if objection]:
        message = f"{by_rank[wrong[0]]} (wrong on {name_ranks(wrong)})"
        return Result(status=Status.FAIL, fault="unknown", message=message, ranks=wrong, notes=notes)
    return Result(status=Status.PASS, notes=notes)


def _expected_forms(case: RankCase) -> Outputs:
    """The outputs' names, formats and shapes. Their values are of no use: that tool draws other inputs."""
    view = Chosen([0]) if case.traits.linear_in_columns else EVERYTHING
    return case.truth(case.random_inputs(calibrated=False), view, with_noise=False)


def _objection(folder: CaseFolder, version: str, name: str, like: Value, standard: str) -> str | None:
    rule, path = extras_of(folder.case.operator).established_rule, folder.file_of(version, name)
    cascade_path, reference_path = (folder.file_of(each, name) for each in ("cascade", "reference"))
    # That tool routes tokens in its own way, so only its files know how many a rank got.
    size = None if folder.form.counts else [torch.Size(like.shape).numel() * min(like.format.bits, 8) // 8]
    cascade = read_tensor(cascade_path, like.format.stored, size)
    actual = read_tensor(path, like.format.stored, cascade.shape)
    newest_input = max((each.stat().st_mtime_ns for each in folder.inputs.glob("*.bin")), default=0)
    if version == "program" and path.stat().st_mtime_ns < newest_input:
        raise BadFile(f"{path} is stale: it is older than the inputs")
    truth: Tensor = cascade
    if not like.is_copy and ((standard, rule) != ("established", "B-cascade") or reference_path.exists()):
        truth = read_tensor(reference_path, reference_format(folder, like.format).stored, cascade.shape)
        if standards.are_unrelated(cascade, truth):
            raise BadFile(f"{cascade_path} and {reference_path} do not come from the same inputs")
    objection = standards.objection(
        standard, actual=actual, cascade=cascade, truth=truth, established_rule=rule, copied=like.is_copy
    )
    return objection and f"{path.name}: {objection}"
