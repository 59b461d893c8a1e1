"""aclnn_golden and the mc2_save scenes: they save a case, and judge nothing."""

from dataclasses import replace
from pathlib import Path

from mc2_harness.engine.run_case import CaseRunner
from mc2_harness.results.record import Result, Status
from mc2_harness.results.wording import name_ranks
from mc2_harness.scenes.saved.case_list import list_case
from mc2_harness.scenes.saved.folder import RESULTS, CaseFolder
from mc2_harness.scenes.saved.reference import save_reference
from mc2_harness.verdict.calls import call_in_a_row, is_large, run_cascade
from mc2_harness.verdict.rank_case import RankCase


class SaveRunner(CaseRunner):
    def run(self, case: RankCase, evidence: Path | None) -> Result:
        folder = CaseFolder(case, self.config)
        # However this case ends, the offline report must neither miss it nor judge an earlier run's results.
        folder.record(RESULTS, [])
        # The offline report could not tell that a kernel ignores the storage offset.
        upload = case.upload(case.random_inputs(), with_offset=False)
        cascade = run_cascade(case, upload)
        case.rank.phase("saving")
        folder.save_inputs(upload.host, cascade)
        if self.config.scene.calls_kernel:
            if case.group.rank == 0:
                list_case(folder, next(iter(cascade.values())).data.dtype, self.config.out, evidence)
            case.group.meet()
            [call] = call_in_a_row(case, [upload], cascade)
            # A raw file would hide a wrong shape or dtype of the right size.
            forms = {name: (tensor.shape, tensor.dtype) for name, tensor in call.outputs.items()}
            malformed = case.group.share(
                forms != {name: (v.data.shape, v.data.dtype) for name, v in cascade.items()}
            )
            if wrong := [rank for rank, is_wrong in enumerate(malformed) if is_wrong]:
                message = f"an output's shape or dtype differs from the cascade's (on {name_ranks(wrong)})"
                return Result(status=Status.FAIL, fault="shape-or-dtype", message=message, ranks=wrong)
            folder.save_outputs(
                "fused", {name: replace(cascade[name], data=call.outputs[name]) for name in cascade}
            )
        # The offline report needs the reference. The aclnn scene does not, so it gets only a cheap one.
        if self.config.scene.calls_kernel or not is_large(case):
            save_reference(folder, upload.host, cascade)
        return Result(status=Status.PASS, message=f"saved in {folder.path}, and not judged")
