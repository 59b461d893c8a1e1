import pytest

from mc2_harness.tools.selftest.faults import FAULTS
from mc2_harness.tools.selftest.injector import FaultInjector
from mc2_harness.tools.selftest.variants import VARIANTS
from mc2_harness.verdict.calls import Method, call_for_verdict
from mc2_harness.verdict.judge import judge
from op_class.registry import operators
from tests.operators.quant_rows import V4, operator_at
from tests.operators.thread_ranks import on_ranks

[CUT] = [fault for fault in FAULTS if fault.description == "keeps 2 mantissa bits"]
FP8_TRAFFIC = [mode for mode in operators()[V4].options["mode"] if "per_tile" in str(mode)]


@pytest.mark.parametrize("number", range(4))
def test_the_noise_of_fp8_traffic_does_not_hide_a_result_that_is_cut_to_2_bits(number):
    operator = operator_at(V4, {"mode": FP8_TRAFFIC[number], "m": 34, "k": 257, "n": 72})

    def status_with(wrapper, case):
        injector = FaultInjector(operator, case.rank, wrapper)
        return judge(injector, call_for_verdict(injector, Method.FULL)).status

    statuses = on_ranks(operator, lambda case: [status_with(each, case) for each in (VARIANTS[0], CUT)])
    assert statuses == [["PASS", "FAIL"]] * 2
