import pytest

from mc2_harness.engine.outcomes import result_of
from mc2_harness.launch.outcome import Outcome, RankReport

OLD_BINDING = "Unknown keyword argument 'comm_mode' for operator 'npu::npu_gmm_alltoallv'. Schema: npu::npu_"


@pytest.mark.parametrize(
    ("text", "skip_reasons", "status"),
    [
        (OLD_BINDING, ["it is not documented for 910B"], "SKIP"),
        (OLD_BINDING, [], "ERROR"),
        (OLD_BINDING.replace("npu::", "aten::"), ["it is not documented for 910B"], "ERROR"),
    ],
)
def test_a_keyword_that_torch_npu_lacks_skips_only_what_the_chip_lacks_too(text, skip_reasons, status):
    outcome = Outcome("error", [], [0], text, 0, [RankReport(0, "raised", "fused", "RuntimeError", text)])
    assert result_of(outcome, skip_reasons).status == status
