"""Workbooks for these tests."""

from pathlib import Path

from mc2_harness.cases.writer import write_workbook

ALL_REDUCE, GATHER, SCATTER = "aclnnMatmulAllReduce", "aclnnAllGatherMatmul", "aclnnMatmulReduceScatter"
KERNELS = Path(__file__).with_name("kernels.py")
# The kernels of that file do DEEDS[M - FIRST_M].
FIRST_M = 100
DEEDS = (
    *("hang", "segfault", "kill", "out_of_memory", "raise_alone", "extra_collective", "wait_for_gate"),
    *("refuse", "refuse_alone", "refuse_beside_hang", "refuse_beside_accept"),
    *("python_error", "small_buffer", "core_exception"),
    *("graph_break", "slow_compilation", "hang_in_graph"),
    *("needs_deterministic_mode", "steadily_wrong", "random", "last_bit"),
)


def case(name, m=8, k=256, n=16, **cells):
    return {
        "case_name": name,
        "input_tensor_shape": [[m, k], [k, n]],
        "input_tensor_dtype": ["fp16", "fp16"],
        "input_tensor_range": [(-1, 1), (-1, 1)],
        **cells,
    }


def deed(what, name=None, **cells):
    return case(name or what, FIRST_M + DEEDS.index(what), **cells)


def plain_cases(count):
    return [case(f"plain_{number}", m=8 * (1 + number % 12)) for number in range(1, count + 1)]


def book(folder, rows, op=ALL_REDUCE, sheet="Sheet1"):
    from op_class.registry import operators

    path = folder / f"{op}.xlsx"
    write_workbook(path, {sheet: rows}, operators()[op])
    return path
