"""Is the kernel's result right?"""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from mc2_harness.cases.arithmetic import FP32_RANK_SUM
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.run_case import CaseRunner
from mc2_harness.op_interface.extras import extras_of
from mc2_harness.results.record import Result, Status
from mc2_harness.results.wording import name_ranks
from mc2_harness.scenes.precision.evidence import keep_evidence
from mc2_harness.scenes.precision.stress import stress
from mc2_harness.verdict.calls import Call, Method, call_for_verdict, method_for
from mc2_harness.verdict.declared import check_rank_sum, explanation
from mc2_harness.verdict.huge import is_huge, judge_huge
from mc2_harness.verdict.judge import judge
from mc2_harness.verdict.rank_case import RankCase
from mc2_harness.verdict.uploads import as_bytes


class PrecisionRunner(CaseRunner):
    draws_ahead = True

    def run(self, case: RankCase, evidence: Path | None) -> Result:
        if is_huge(case.operator) and not self.config.standard:
            return judge_huge(case)
        return check_precision(case, self.config, evidence)[0]


def check_precision(case: RankCase, config: RunConfig, evidence: Path | None) -> tuple[Result, Call]:
    """The verdict, and the call that took the workbook's data."""
    method = Method.FULL if config.standard else method_for(case)
    calls = call_for_verdict(case, method)
    result = judge(case, calls, method, config.standard)
    random = calls[0]
    if result.status is Status.FAIL and not config.standard:
        result.message += explanation(case, calls, method, result)
    if result.status is Status.PASS and FP32_RANK_SUM in case.arithmetic:
        result, calls = check_rank_sum(case, result, calls)
    more_calls = case.operator.stress
    if more_calls and result.status is Status.PASS and (failure := stress(case, random, more_calls)):
        result, calls = failure
    if case.operator.weight_same and extras_of(case.operator).same_weights_same_output:
        _compare_ranks(case, random, result)
    if result.status is Status.FAIL and evidence:
        result.notes += keep_evidence(case, calls, evidence)
    if result.status is Status.PASS:
        case.rank.earlier_outputs.hold(case.operator.case_name, [call.on_device for call in calls])
    return result, random


def md5_of(outputs: Mapping[str, Tensor]) -> dict[str, str]:
    return {
        name: hashlib.md5(as_bytes(tensor).numpy().data, usedforsecurity=False).hexdigest()
        for name, tensor in outputs.items()
    }


def _compare_ranks(case: RankCase, call: Call, result: Result) -> None:
    result.md5 = digests = case.group.share(md5_of(call.outputs))
    commonest = max(digests, key=digests.count)
    others = [rank for rank, digest in enumerate(digests) if digest != commonest]
    result.same_on_all_ranks = not others
    if others and result.status is Status.PASS:
        result.status, result.fault, result.ranks = Status.FAIL, "nondeterministic", others
        result.message = (
            f"with equal weights, the output's MD5 on {name_ranks(others)} differs from the others'"
        )
