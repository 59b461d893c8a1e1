"""The rows of the three established performance files, and of the overlap file."""

from collections.abc import Iterator

from mc2_harness.results.csv_rows import Rows
from mc2_harness.results.record import CaseRecord
from mc2_harness.results.timing import Timing
from mc2_harness.results.wording import name_values

INPUT_COLUMNS = ("input_tensor_shape", "input_tensor_range", "input_tensor_dtype")

# The established files differ by operator and chip, and scripts index their columns by position.
CHIPS_WITHOUT_MASK_RATE = ("910B", "910C", "310P")


def performance_rows(record: CaseRecord, tag: str) -> Iterator[Rows]:
    timing = record.timing
    if timing is None:
        return
    op, layout = record.op, timing.csv_layout
    has_mask_rate = layout == "always_mask_rate" or timing.chip not in CHIPS_WITHOUT_MASK_RATE
    has_phases = layout != "no_matmul" and (has_mask_rate or layout == "always_phases")
    phases = [timing.communication_us, timing.compute_us] if has_phases else []
    columns = _comparison(record, timing) | (_masking(timing) if has_mask_rate else {})
    yield Rows(f"{op}{tag}_performance_result.csv", [list(columns.values())], header=list(columns))
    for prefix, measured, extra in (("mc2", timing.fused, []), ("hccl_mm", timing.cascade, phases)):
        row = [record.case_name, measured.slowest_rank, *extra, measured.memory_mb, measured.median_us]
        yield Rows(f"{prefix}_{op}{tag}_pro_result.csv", [row])


def overlap_rows(record: CaseRecord, tag: str) -> Iterator[Rows]:
    if not (timing := record.valid_timing):
        return
    # It imports numpy, which a command that times nothing should not wait for.
    from mc2_harness.results.timing_statistics import figures_of

    speed_up = figures_of(timing).speed_up
    columns = {
        "op_name": record.op,
        "case_name": record.case_name,
        "world_size": record.world_size,
        "sizes": name_values(record.form.sizes),
        "dtypes": " ".join(record.form.dtypes),
        "fused_us": timing.fused.median_us,
        "cascade_us": timing.cascade.median_us,
        "speed_up": speed_up.value,
        "speed_up_low": speed_up.low,
        "speed_up_high": speed_up.high,
        "compute_us": timing.compute_us,
        "communication_us": timing.communication_us,
        "limit_us": timing.limit_us,
        "limit_share": timing.limit_share,
        "bound_by": timing.bound_by,
        "tflops": timing.fused.tflops,
        "bus_gb_per_s": timing.fused.bus_gb_per_s,
        "slow_rank": timing.slow_rank,
        "run": record.run,
    }
    yield Rows(f"{record.op}{tag}_overlap.csv", [list(columns.values())], header=list(columns))


def _comparison(record: CaseRecord, timing: Timing) -> dict[str, object]:
    fused, cascade = timing.fused, timing.cascade
    return {
        "op_name": record.op,
        "case_name": record.case_name,
        **dict(zip(INPUT_COLUMNS, timing.input_cells, strict=False)),
        "mc2_memory": fused.memory_mb,
        "golden_memory": cascade.memory_mb,
        "memory_rate": fused.memory_mb / cascade.memory_mb if cascade.memory_mb else "",
        "mc2_prof": fused.median_us,
        "golden_prof": cascade.median_us,
        # A wrong kernel earns no speed-up. Scripts still read "nan" as a number.
        "prof_rate": timing.speed_up if timing.valid else "nan",
        "recordtime": f"{record.finished:%Y-%m-%d %H:%M:%S}",
    }


def _masking(timing: Timing) -> dict[str, object]:
    cells: dict[str, object] = {
        "avg_hccl": timing.communication_us,
        "avg_matmul": timing.compute_us,
        "mask_rate": timing.mask_rate,
        "result": "PASS" if timing.mask_rate > _required_mask_rate(timing) else "FAIL",
    }
    if timing.csv_layout == "no_matmul":
        cells = dict.fromkeys(cells, "")
    return cells if timing.valid else cells | {"mask_rate": "nan", "result": "INVALID"}


def _required_mask_rate(timing: Timing) -> float:
    if timing.csv_layout == "always_mask_rate":
        return 0.1 if timing.cascade.median_us <= 2000 else 0.2
    return 0.7
