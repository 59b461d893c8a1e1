"""One right operator, and one for each check of the conformance suite that only that check refuses."""

from itertools import count

import torch
import torch.distributed as dist
from pydantic import Field

import mc2_harness as mc2


@mc2.register("Right")
class Right(mc2.Operator):
    m: int = mc2.size(1, 64)
    dtype: str = mc2.choice("fp32", "fp16")

    examples = (mc2.Example("odd", {"m": 33}),)

    def inputs(self, rank):
        yield mc2.left("x1", (self.m, 32), self.dtype)
        yield mc2.right("x2", (32, 8), self.dtype)

    def golden(self, x, ops):
        return {"y": ops.all_reduce(ops.matmul(x.x1, x.x2))}

    def fused(self, x, kernels, group):
        total = x.x1.float() @ x.x2.float()
        dist.all_reduce(total, group=mc2.process_group(group.hcom))
        return {"y": total.to(x.x1.dtype)}


@mc2.register("IllegalExample")
class IllegalExample(Right):
    def check(self):
        if self.m == 33:
            raise mc2.ColumnError("m", "33 rows are too odd")


@mc2.register("IllegalModel")
class IllegalModel(IllegalExample):
    examples, models = (), Right.examples


@mc2.register("UnreadableIllegal")
class UnreadableIllegal(Right):
    illegal = (mc2.Example("words", {}, {"m": "many"}),)


@mc2.register("DeadChoice")
class DeadChoice(Right):
    def check(self):
        if self.dtype == "fp16":
            raise mc2.ColumnError("dtype", "not yet")


@mc2.register("NoCase")
class NoCase(Right):
    examples = ()

    def check(self):
        raise mc2.ColumnError("m", "never")


@mc2.register("OnlyFirstRank")
class OnlyFirstRank(Right):
    def inputs(self, rank):
        return [super().inputs(rank)][rank if self.m > 32 else 0]


@mc2.register("OneRange")
class OneRange(Right):
    x1_range: tuple[float, float] = (-1, 1)

    @classmethod
    def cells(cls, point):
        return {**super().cells(point), "x1_range": (-1, 1)}

    def check(self):
        if self.x1_range != (-1, 1):
            raise mc2.ColumnError("x1_range", "no other range")


@mc2.register("WrongPoint")
class WrongPoint(Right):
    def point(self):
        return {**super().point(), "m": 1}


@mc2.register("ChangingDefault")
class ChangingDefault(Right):
    serial: int = Field(default_factory=count().__next__)


@mc2.register("NoSum")
class NoSum(Right):
    def fused(self, x, kernels, group):
        return {"y": (x.x1.float() @ x.x2.float()).to(x.x1.dtype)}


@mc2.register("Unsteady")
class Unsteady(Right):
    """Right within rounding, but its last bit changes from call to call."""

    dtype: str = mc2.choice("fp32")

    def fused(self, x, kernels, group):
        y = super().fused(x, kernels, group)["y"]
        return {"y": torch.nextafter(y, y * 2) if next(_calls) % 2 else y}


@mc2.register("NoGolden")
class NoGolden(mc2.Operator):
    inputs, fused = Right.inputs, Right.fused


_calls = count()
