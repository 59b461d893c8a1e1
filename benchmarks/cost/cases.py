"""The aclnnMatmulAllReduce cases that are measured, and their workbook in the established layout."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from openpyxl import Workbook


class Case(NamedTuple):
    m: int
    k: int
    n: int
    dtype: str = "bf16"
    bias: bool = False
    transposed: bool = False

    @property
    def call_bytes(self) -> int:
        """One call's inputs and outputs on one rank."""
        elements = self.m * self.k + self.k * self.n + self.m * self.n + self.bias * self.n
        return elements * (4 if self.dtype == "fp32" else 2)

    def cells(self) -> dict[str, object]:
        weight = [self.n, self.k] if self.transposed else [self.k, self.n]
        return {
            "input_tensor_shape": str([[self.m, self.k], weight, [self.n]]),
            "input_tensor_dtype": str([self.dtype] * 3),
            "input_tensor_range": str([(-1, 1)] * 3),
            "is_bias": int(self.bias),
            "is_trans_b": int(self.transposed),
        }


def drawn(count: int, m: tuple[int, int], k_and_n: tuple[int, int]) -> list[Case]:
    """The same cases every time, with sizes uniform between the bounds."""
    draw = random.Random(0)
    return [
        Case(
            draw.randint(*m),
            draw.randint(*k_and_n),
            draw.randint(*k_and_n),
            draw.choice(["fp16", "bf16"]),
            bias=draw.random() < 0.5,
            transposed=draw.random() < 0.5,
        )
        for _ in range(count)
    ]


def small(count: int) -> list[Case]:
    return drawn(count, m=(1, 256), k_and_n=(256, 1024))


def tiny(count: int) -> list[Case]:
    return drawn(count, m=(1, 16), k_and_n=(16, 64))


def write_workbook(folder: Path, cases: Sequence[Case], ranks: int) -> Path:
    book = Workbook()
    sheet = book.worksheets[0]
    sheet.append(["case_name", "world_size", "seed", *cases[0].cells()])
    for number, case in enumerate(cases, 1):
        sheet.append([f"case_{number}", ranks, number, *case.cells().values()])
    path = folder / "aclnnMatmulAllReduce.xlsx"
    book.save(path)
    return path
