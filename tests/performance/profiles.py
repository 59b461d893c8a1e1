"""Writes profiler files with the quirks of real ones."""

from decimal import Decimal

ORIGIN_US = Decimal("1790000000123456.001")
OP_SUMMARY = "Device_id,Task ID,Op Name,OP Type,Task Type,Task Start Time(us),Task Duration(us),Input Shapes"
KERNEL_DETAILS = "Step Id,Task ID,Name,Type,Accelerator Core,Start Time(us),Duration(us),Input Shapes"


def write_tasks(path, tasks, header=OP_SUMMARY, line_end="\n"):
    """Each task is (name, type, core, start, duration), in microseconds."""
    lines = [
        f'0,N/A,{name},{kind},{core},{ORIGIN_US + Decimal(f"{start:.3f}")}\t,{duration},"""8,4;;4,2"""'
        for name, kind, core, start, duration in tasks
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(line + line_end for line in [header, *lines]).encode())
    return path
