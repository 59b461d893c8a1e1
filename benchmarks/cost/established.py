"""One launch of the established method: `python -m benchmarks.cost.established cpu|npu WORKBOOK`.

The cpu launch saves an fp32 reference, and the npu launch compares with it. Every rank imports torch, reads
the workbook and draws its data for itself, in each launch. Files go beside the workbook.
"""

import ast
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.cost import device, three_way

Row = dict[str, Any]


def read_rows(workbook: Path) -> list[Row]:
    header, *lines = openpyxl.load_workbook(workbook).worksheets[0].values
    rows = [dict(zip(header, line, strict=True)) for line in lines]
    lists = [name for name in header if name.startswith("input_tensor_")]
    return [row | {name: ast.literal_eval(row[name]) for name in lists} for row in rows]


def draw_inputs(row: Row, rank: int) -> tuple[Tensor, Tensor, Tensor | None]:
    def draw(index: int, seed: int) -> Tensor:
        np.random.seed(seed)
        values = np.random.uniform(*row["input_tensor_range"][index], row["input_tensor_shape"][index])
        return torch.from_numpy(values).to(device.DTYPES[row["input_tensor_dtype"][index]])

    x1, x2 = draw(0, row["seed"]), draw(1, row["seed"])
    return x1, x2.t() if row["is_trans_b"] else x2, draw(2, 3 * rank) if row["is_bias"] else None


def reference_file(folder: Path, row: Row, rank: int) -> Path:
    return folder / "bin_path" / row["case_name"] / "output" / str(rank) / "output_cpu.bin"


def save_reference(folder: Path, row: Row, rank: int) -> None:
    path = reference_file(folder, row, rank)
    path.parent.mkdir(parents=True, exist_ok=True)
    device.cascade(*draw_inputs(row, rank), torch.float32).numpy().tofile(path)


def compare(folder: Path, row: Row, rank: int, kernel: Callable[..., Tensor]) -> None:
    name = row["case_name"]
    if rank == 0:
        append(folder / "case_name.csv", name)
    x1, x2, bias = draw_inputs(row, rank)
    start = time.perf_counter()
    cascade = device.cascade(x1, x2, bias, x1.dtype)
    fused = kernel(x1, x2, device.HCOM, bias=bias)
    append(folder / "device_seconds.csv", name, time.perf_counter() - start)
    reference = np.fromfile(reference_file(folder, row, rank), np.float32)
    largest = torch.finfo(x1.dtype).max
    passed = three_way.passes(fused.float().numpy(), cascade.float().numpy(), reference, largest)
    append(folder / "result.csv", name, rank, "PASS" if passed else "FAIL")


def append(path: Path, *cells: object) -> None:
    with path.open("a") as file:
        file.write(",".join(map(str, cells)) + "\n")


def run_rank(rank: int, scene: str, workbook: Path) -> None:
    rows, folder = read_rows(workbook), workbook.parent
    device.connect(folder / f"{scene}.store", rank, rows[0]["world_size"])
    kernel = device.load_kernel() if scene == "npu" else None
    for row in rows:
        if kernel:
            compare(folder, row, rank, kernel)
        else:
            save_reference(folder, row, rank)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    scene, workbook = sys.argv[1], Path(sys.argv[2])
    torch.multiprocessing.spawn(run_rank, (scene, workbook), nprocs=read_rows(workbook)[0]["world_size"])
