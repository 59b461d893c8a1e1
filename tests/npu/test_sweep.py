"""The whole tool on the npu device: the real torch_npu over the stand-in libraries, on two ranks."""

import pytest

from tests.npu.sweeps import row, sweep, tensor
from tests.standin import build
from tests.standin.machine import Fault, StandIn

ALL_REDUCE, GATHER, SCATTER = "aclnnMatmulAllReduce", "aclnnAllGatherMatmul", "aclnnMatmulReduceScatter"
SIZES = {"m": 6, "k": 256, "n": 24}
LEGAL = [
    row(ALL_REDUCE, "reduce", **SIZES),
    row(ALL_REDUCE, "reduce_bias", **SIZES, dtype="bf16", transposed=True, bias=True, batch=3),
    row(GATHER, "gather", **SIZES),
    row(GATHER, "gather_out", **SIZES, transposed=True, gather_output=True),
    row(SCATTER, "scatter", **SIZES, dtype="bf16", transposed=True),
]
# Each fault strikes only the case with its M.
FAULTY = {
    "wrong_reduce": Fault(ALL_REDUCE, "wrong", rank=1, shape=(8, 256)),
    "wrong_gather": Fault(GATHER, "wrong", rank=0, shape=(10, 256)),
    "wrong_scatter": Fault(SCATTER, "wrong", rank=1, shape=(12, 256)),
    "missing": Fault(ALL_REDUCE, "missing", shape=(14, 256)),
    "refused_alone": Fault(SCATTER, 161002, rank=1, shape=(16, 256)),
}


@pytest.fixture(scope="module")
def on_910b(tmp_path_factory):
    standin = StandIn(tmp_path_factory.mktemp("910B"), faults=tuple(FAULTY.values()))
    faulty = [row(fault.symbol, name, **SIZES | {"m": fault.shape[0]}) for name, fault in FAULTY.items()]
    short = row(GATHER, "short_k", **SIZES | {"k": 128})
    return sweep(standin, [*faulty, short, *LEGAL], "--soc", "910D", "--timeout", 100)


@pytest.fixture(scope="module")
def on_910c(tmp_path_factory):
    standin = StandIn(tmp_path_factory.mktemp("910C"), "910C")
    return sweep(standin, LEGAL, environment=standin.environment() | {"HCCL_EXEC_TIMEOUT": "777"})


def test_matmul_all_reduce_gets_its_strides_and_bias(on_910b):
    x1, x2 = tensor("float16", 6, 256), tensor("float16", 256, 24)
    on_910b.assert_passed_through("reduce", ALL_REDUCE, x1=x1, x2=x2, bias=None, reduce_op="sum")
    x1, x2 = tensor("bfloat16", 3, 6, 256), tensor("bfloat16", 256, 24, transposed=True)
    on_910b.assert_passed_through("reduce_bias", ALL_REDUCE, x1=x1, x2=x2, bias=tensor("bfloat16", 24))


def test_all_gather_matmul_returns_the_gathered_input_on_request(on_910b):
    on_910b.assert_passed_through("gather", GATHER, bias=None, gather_out=tensor("float16", 0))
    x2, gathered = tensor("float16", 256, 24, transposed=True), tensor("float16", 12, 256)
    on_910b.assert_passed_through("gather_out", GATHER, x2=x2, gather_out=gathered)


def test_matmul_reduce_scatter_keeps_one_block(on_910b):
    x2 = tensor("bfloat16", 256, 24, transposed=True)
    on_910b.assert_passed_through("scatter", SCATTER, x2=x2, bias=None, y=tensor("bfloat16", 3, 24))


@pytest.mark.parametrize(
    ("name", "cascade"),
    [
        ("reduce", ["aclnnMatmul", "HcclAllReduce"]),
        ("gather", ["HcclAllGather", "aclnnMatmul"]),
        ("scatter", ["aclnnMatmul", "HcclReduceScatter"]),
    ],
)
def test_the_cascade_runs_on_the_device(on_910b, name, cascade):
    # In any order: torch_npu queues a collective, but asks for an operator's workspace at once.
    assert {call["symbol"] for call in on_910b.calls(name, *cascade)} == set(cascade)


@pytest.mark.parametrize("name", ["wrong_reduce", "wrong_gather", "wrong_scatter"])
def test_one_wrong_element_fails_its_rank(on_910b, name):
    record = on_910b.record(name)
    assert (record.status, record.ranks) == ("FAIL", [FAULTY[name].rank])
    assert on_910b.process.status == 1


@pytest.mark.parametrize(
    ("name", "ranks", "cause"),
    [
        ("missing", [0, 1], f"does not implement {ALL_REDUCE}"),
        # torch_npu 2.1 reports CANN's text without its status code.
        ("refused_alone", [1], "EZ1001" if build.VERSION.startswith("2.1.") else "161002"),
    ],
)
def test_a_call_that_cann_rejects_is_an_error(on_910b, name, ranks, cause):
    record = on_910b.record(name)
    assert (record.status, record.ranks) == ("ERROR", ranks)
    assert cause in record.message


def test_a_refused_row_that_breaks_a_known_limit_is_skipped(on_910b):
    record = on_910b.record("short_k")
    assert record.status == "SKIP" and "[256, 65535)" in record.message


def test_the_record_names_the_detected_chip_and_the_versions(on_910b):
    info = on_910b.run.info
    assert (info.device, info.chip) == ("npu", "910B")
    assert (info.versions["torch_npu"], info.versions["cann"]) == (build.VERSION, on_910b.standin.cann)
    warnings = [line for line in on_910b.process.stderr.splitlines() if "--soc 910D" in line]
    assert len(warnings) == 1 and "910B" in warnings[0]


@pytest.mark.slow
def test_hccl_gives_up_before_the_timeout_unless_the_user_chose(on_910b, on_910c):
    def limits(swept):
        return {int(call["HCCL_EXEC_TIMEOUT"]) for call in swept.standin.calls("HcclCommInit", rank=1)}

    [limit] = limits(on_910b)
    assert 0 < limit < 100
    assert limits(on_910c) == {777}


@pytest.mark.slow
def test_a_chip_that_refuses_an_operator_skips_it(on_910c):
    record = on_910c.record("reduce")
    assert record.status == "SKIP" and "910C" in record.message
    assert on_910c.calls("reduce", ALL_REDUCE), "the chip tables drift, so the call must be tried"
    on_910c.assert_passed_through("gather", GATHER)
    on_910c.assert_passed_through("scatter", SCATTER)
    assert (on_910c.run.info.chip, on_910c.process.status) == ("910C", 0)


@pytest.mark.slow
def test_910d_reaches_the_second_versions(tmp_path):
    swept = sweep(StandIn(tmp_path, "910D"), LEGAL)

    swept.assert_passed_through("reduce_bias", ALL_REDUCE)
    swept.assert_passed_through("gather_out", f"{GATHER}V2", x1_scale=None, x2_scale=None)
    swept.assert_passed_through("scatter", f"{SCATTER}V2", x1_scale=None, x2_scale=None)
    assert swept.run.info.chip == "910D"
    assert f"{GATHER}V2" in swept.process.stdout


def only_error(swept):
    assert swept.process.status == 2
    [line] = swept.process.stderr.splitlines()
    return line


@pytest.mark.slow
def test_torch_npu_without_cann_does_not_fall_back_to_the_cpu(tmp_path):
    standin = StandIn(tmp_path)
    line = only_error(sweep(standin, LEGAL, environment=standin.environment(with_cann=False)))
    assert "torch_npu is installed" in line and "libhccl.so" in line and "--device cpu" in line


@pytest.mark.slow
def test_too_few_visible_cards_are_named(tmp_path):
    standin = StandIn(tmp_path)
    environment = standin.environment() | {"ASCEND_RT_VISIBLE_DEVICES": "3"}
    assert "ASCEND_RT_VISIBLE_DEVICES=3" in only_error(sweep(standin, LEGAL, environment=environment))
