"""MoE dispatch and combine through the real torch_npu. test_shipped_rows.py runs all their modes."""

import pytest

from tests.npu.sweeps import row, sweep, tensor
from tests.standin.machine import StandIn
from tests.tool import ROOT, launch

pytestmark = pytest.mark.slow

DISPATCH, COMBINE, NORM = (
    f"aclnnMoeDistribute{name}" for name in ("DispatchV2", "CombineV2", "CombineAddRmsNorm")
)
DISPATCH_V4, COMBINE_V4 = "aclnnMoeDistributeDispatchV4", "aclnnMoeDistributeCombineV4"
SMALL = {"bs": 3, "h": 1024, "local_experts": 2, "k": 2}
# Its window needs 2 x (512 x 96 x 2 x 2560 + 3 x 96 x 2048) bytes, which are 482 MB.
MANY_EXPERTS = SMALL | {"bs": 96, "local_experts": 512}


def test_the_arguments_and_the_buffer_that_cann_gets(tmp_path):
    rows = [
        row(DISPATCH, "int8", **SMALL, quant="int8_smooth", batches="roomy", expert_token_nums_type=0),
        row(DISPATCH, "many_experts", **MANY_EXPERTS),
        row(DISPATCH, "hierarchy", **SMALL, comm_alg="hierarchy"),
        row(COMBINE, "pair", **SMALL, comm_alg="fullmesh_v2", special="all", batches="masked_pairs"),
        row(NORM, "norm", {"norm_eps": 0.25}, **SMALL, shared="one_rank"),
    ]
    swept = sweep(StandIn(tmp_path, "910C"), rows)
    assert "HCCL_BUFFSIZE is set to 482: the case many_experts needs 482 MB" in swept.process.stdout
    assert {call["HCCL_BUFFSIZE"] for call in swept.standin.calls("HcclCommInit", rank=1)} == {"482"}
    swept.assert_passed_through("many_experts", DISPATCH_V4, experts=1024)
    swept.assert_passed_through(
        "int8",
        DISPATCH_V4,
        quant_mode=2,
        global_bs=10,
        count_type=0,
        weights=None,
        expand_x=tensor("int8", 20, 1024),
    )
    assert (
        swept.record("hierarchy").status == "SKIP" and "multiple of 16" in swept.record("hierarchy").message
    )
    assert (swept.record("pair").status, swept.record("norm").status) == ("PASS", "PASS")
    calls = swept.calls("pair", DISPATCH_V4, COMBINE_V4)
    assert [(call["symbol"], call["comm_alg"]) for call in calls] == [
        (DISPATCH_V4, "fullmesh_v2"),
        (COMBINE_V4, ""),
    ] * 4
    assert (calls[1]["mask"], calls[1]["const"]) == (tensor("bool", 3, 2), 2)
    [(eps, shared_ranks)] = {(call["eps"], call["shared_ranks"]) for call in swept.calls("norm", f"{NORM}V2")}
    assert (eps, shared_ranks) == (0.25, 1)


def test_a_buffer_that_the_user_set_too_small_is_named_and_kept(tmp_path):
    standin = StandIn(tmp_path, "910C")
    rows = [row(DISPATCH, "small", **SMALL), row(DISPATCH, "many_experts", **MANY_EXPERTS)]
    swept = sweep(standin, rows, environment=standin.environment() | {"HCCL_BUFFSIZE": "300"})
    assert "HCCL_BUFFSIZE=300 is too small: the case many_experts needs 482 MB" in swept.process.stderr
    assert (swept.record("small").status, swept.record("many_experts").status) == ("PASS", "ERROR")
    assert "too SMALL" in swept.record("many_experts").message


def test_every_illegal_row_is_refused(tmp_path):
    standin = StandIn(tmp_path, "910C")
    books = [ROOT / "excel" / f"{name}.xlsx" for name in (DISPATCH, COMBINE, NORM)]
    flags = "--sheet", "exception", "--scene", "dfx", "--world_size", 2
    records = launch(tmp_path, "--xlsx", *books, *flags, env=standin.environment()).run.records
    assert len(records) >= 15 and [(r.case_name, r.message) for r in records if r.status != "PASS"] == []


def test_torchair_converts_the_three(tmp_path):
    rows = [row(COMBINE, "pair", **SMALL), row(NORM, "norm", {"graph_type": 2}, **SMALL)]
    swept = sweep(StandIn(tmp_path, "910C"), rows, "--scene", "graph")
    assert [(record.status, record.message) for record in swept.run.records] == [("PASS", "")] * 2
    converted = {each["type"] for call in swept.standin.calls("GeGraph") for each in call["operators"]}
    assert {name.removeprefix("aclnn") for name in (DISPATCH, COMBINE, NORM)} <= converted
