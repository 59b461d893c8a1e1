import pytest

from mc2_harness.results.ascend_logs.codes import explain, is_refusal, summarize

STAMP = "[PID: 4242] 2026-02-03-08:00:01.100.200"
WRAPPER = "[ERROR] 2026-02-03-08:00:01 (PID:161002, Device:0, RankID:1) ERR00100 PTA call acl api failed."
BAD_ARGUMENT = f"""call aclnnMatmulAllReduce failed, error code is 161002
{WRAPPER}
{STAMP} AclNN_Parameter_Error(EZ1001): bias has 7 elements, not 8."""
SMALL_BUFFER = "HCCL_BUFFSIZE is too SMALL, need 300MB, HCCL_BUFFSIZE=200MB."
CONVERTER = """Traceback (most recent call last):
  File "/lib/torchair/{file}.py", line 67, in check
    raise {error}(message)
{error}: x1 must be fp16.
[ERROR] 2026-02-03-08:00:01 (PID:1, Device:0, RankID:1) ERR03001 GRAPH invalid parameter"""


def tiling_failure(reason):
    return f"""{WRAPPER}
{STAMP} Execution_Error(EZ1008): Operator AllGatherMatmul_3: Failed to execute tiling function.
        Solution: if you cannot find the tiling function or are out of memory, reinstall.
TraceBack (most recent call last):
        {reason}[FUNC:Check][FILE:tiling.cpp][LINE:10]
        Check failed.[FUNC:Tiling][FILE:tiling.cpp][LINE:90]"""


@pytest.mark.parametrize(
    ("text", "code", "cause"),
    [
        (BAD_ARGUMENT, "161002", "arguments"),
        ("errno[561002] OpName:[MatmulAllReduce_0] no", "561002", "tiling"),
        ("stream synchronize failed, error code:507015", "507015", "kernel"),
        ("Get_Socket_Timeout(EI0006): no answer", "EI0006", "peer"),
        ("call X failed, detail:EZ9999[PID: 3] oops", "EZ9999", "unknown"),
        ("EQ1234: from a later release", "EQ1234", "unknown"),
        ("bind failed: is the port is being used by other process", "port-in-use", "environment"),
        ("NPU out of memory. Tried to allocate 2.00 GiB", "out-of-memory", "environment"),
        ("errorStr: address out of range", "core-exception", "kernel"),
        (tiling_failure(SMALL_BUFFER), "buffer-too-small", "environment"),
    ],
)
def test_the_most_telling_error_comes_first(text, code, cause):
    assert (explain(text)[0].code, explain(text)[0].cause) == (code, cause)


@pytest.mark.parametrize(
    "text",
    [
        "shape [161002, 507015] (PID:561002, Device:0)",
        "error code = 0x161002, comm = 0xEE1001",
        "error code is 1610020, result 161002.5",
        "case_EZ1001: bin_path/ERR01001/x.bin",
        "HCCL_BUFFSIZE=200",
    ],
)
def test_lookalikes_are_not_codes(text):
    assert explain(text) == []


@pytest.mark.parametrize(
    "text",
    [
        BAD_ARGUMENT,
        tiling_failure("k is 8, below 256."),
        "m must divide by 8\n[ERROR] (PID:1, Device:0, RankID:0) ERR01001 OPS invalid parameter",
        "call X failed, detail:EZ9999: Inner Error!\nTiling failed",
        "error code is 161002\nInvalid_Input(EZ0012): bad dtype",
        CONVERTER.format(file="ge_converter/custom/matmul_reduce_scatter", error="AssertionError"),
    ],
)
def test_refusals(text):
    assert is_refusal(text)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ZeroDivisionError: division by zero",
        WRAPPER,
        "EZ9999: Inner Error!",
        "error code is 561003\nEZ1001: no binary",
        tiling_failure(SMALL_BUFFER),
        tiling_failure("Do not find tiling func of AllGatherMatmul!"),
        BAD_ARGUMENT + "\nEL0004: Failed to allocate memory.",
        BAD_ARGUMENT + "\nEI0099: a new communication error",
        BAD_ARGUMENT + "\nerror code is 507035",
        "aclnnNew not in libopapi.so\nERR01001 OPS invalid parameter",
        CONVERTER.format(file="fx2ge_converter", error="AssertionError"),
        CONVERTER.format(file="ge_converter/custom/other", error="NotImplementedError"),
    ],
)
def test_other_failures_are_not_refusals(text):
    assert not is_refusal(text)


@pytest.mark.parametrize(
    ("text", "summary"),
    [
        ("", ""),
        (BAD_ARGUMENT, "AclNN_Parameter_Error(EZ1001): bias has 7 elements, not 8."),
        (tiling_failure("k is 8, below 256."), "k is 8, below 256."),
        (tiling_failure(SMALL_BUFFER), SMALL_BUFFER),
        ("m must divide by 8\n[ERROR] (PID:1) ERR01001 OPS invalid parameter", "m must divide by 8"),
        (CONVERTER.format(file="x", error="ValueError"), "ValueError: x1 must be fp16."),
        ("x" * 1000, "x" * 297 + "..."),
    ],
)
def test_the_summary_is_the_reason(text, summary):
    assert summarize(text) == summary


def test_hccls_own_code_comes_before_torch_npus_code_for_any_hccl_failure():
    text = "ERR02200 DIST call hccl api failed.\nEJ0003: Cannot bind the port."
    assert [each.code for each in explain(text)] == ["EJ0003", "ERR02200"]
