"""The verdict on a saved result. Its kernel cannot be called again, and the device's own is another one."""

from torch import Tensor

from mc2_harness.results.record import Result, Status, WrongOutput
from mc2_harness.results.wording import name_ranks
from mc2_harness.verdict.call_checks import first_check
from mc2_harness.verdict.calls import Call
from mc2_harness.verdict.diagnosis import operands, order, patterns, terms
from mc2_harness.verdict.diagnosis.inquiry import Inquiry
from mc2_harness.verdict.judge import judge, objection_of
from mc2_harness.verdict.rank_case import RankCase
from mc2_harness.verdict.uploads import Upload
from mc2_harness.verdict.wrong_outputs import wrong_outputs

# Those that need only the truth.
_CAUSES = (
    patterns.isolated,
    operands.other_reading,
    terms.one_factor,
    terms.rank_factors,
    patterns.left_at_zero,
    order.moved_rows,
    operands.lost_at_an_end,
    patterns.region,
)


class _KernelWanted(Exception):
    """The usual diagnosis of a wrong output has come to a question that only the kernel can answer."""


class _WithoutKernel(RankCase):
    def fused(self, upload: Upload) -> dict[str, Tensor]:
        raise _KernelWanted


def judge_saved(case: RankCase, call: Call, standard: str | None) -> Result:
    try:
        return judge(_WithoutKernel(case.operator, case.rank), [call], standard=standard)
    except _KernelWanted:
        return _failure(case, call, standard)


def _failure(case: RankCase, call: Call, standard: str | None) -> Result:
    group, checked = case.group, first_check(case, call, sampled=False)
    inquiry = Inquiry.of_first_wrong_output(case, checked)
    assert inquiry is not None
    fault, sentence = next(filter(None, (cause(inquiry) for cause in _CAUSES)), None) or patterns.unknown(
        inquiry
    )
    if standard and not any(group.share(objection_of(case, checked, standard))):
        return Result(
            status=Status.PASS,
            message=f"{standard} passes it, but the default checks do not: {fault}: {sentence}",
        )
    by_rank = group.share([output.model_dump() for output in wrong_outputs([checked], group.rank)])
    wrong = [rank for rank, outputs in enumerate(by_rank) if outputs]
    result = Result(status=Status.FAIL, fault=fault, ranks=wrong, method="full")
    result.message = f"{sentence} (wrong on {name_ranks(wrong)})"
    result.wrong_outputs = [WrongOutput(**output) for outputs in by_rank for output in outputs]
    return result
