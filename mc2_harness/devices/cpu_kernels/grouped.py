"""The unfused grouped matmul, and the steps that any matmul over a list of weights needs."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from torch import Tensor

from mc2_harness.devices.cpu_kernels import checks
from mc2_harness.devices.cpu_kernels.checks import one_of, require
from mc2_harness.devices.cpu_kernels.products import Product, plain_product


def npu_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    bias: list[Tensor] | None = None,
    group_list: Tensor | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
) -> Iterator[list[Tensor]]:
    """torch_npu's entry without its quantisation and activation keywords, in two of its modes.

    group_type -1: one x, weight and output per group. group_type 0: one x, cut by group_list, one
    (groups, k, n) weight and one output.
    """
    one_of("group_type", group_type, -1, 0)
    one_of("group_list_type", group_list_type, 0, 1)
    one_of("split_item", split_item, *((0, 1) if group_type else (2, 3)))
    if group_type:
        checks.absent("with group_type=-1", group_list=group_list)
        products = [
            plain_product(*operands, fp32_bias=True) for operands in operands_by_group(x, weight, bias)
        ]
        outputs = new_outputs(products, stacked=False)
        yield outputs
    else:
        rows, counts = single_x(x), checks.given("group_list", group_list, "with group_type=0")
        require(len(weight) == 1 and weight[0].dim() == 3, "group_type=0 needs one (groups, k, n) weight")
        checks.shaped("group_list", counts, weight[0].shape[:1])
        outputs = [rows.new_empty(rows.shape[0], weight[0].shape[2])]
        yield outputs
        ends = list(accumulate(counts.tolist())) if group_list_type else counts.tolist()
        groups = operands_by_group(
            cut_rows(rows, ends), weight[0].unbind(), bias[0].unbind() if bias else None
        )
        products = [plain_product(*operands, fp32_bias=True) for operands in groups]
    for product, target in zip(products, output_parts(products, outputs), strict=True):
        product.fill(target)


def single_x(x: list[Tensor]) -> Tensor:
    require(len(x) == 1, f"x must be a single tensor when group_list cuts it, not {len(x)}")
    checks.dimensions("x", x[0], 2)
    return x[0]


def cut_rows(x: Tensor, ends: list[int]) -> list[Tensor]:
    bounds = [0, *ends]
    ordered = bounds == sorted(bounds) and bounds[-1] == x.shape[0]
    require(ordered, f"group_list must be running totals that end at x's {x.shape[0]} rows, not {ends}")
    return [x[start:stop] for start, stop in pairwise(bounds)]


def operands_by_group(
    x: Sequence[Tensor], weight: Sequence[Tensor], bias: Sequence[Tensor] | None
) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    require(len(x) == len(weight) > 0, f"there are {len(x)} groups of rows but {len(weight)} weights")
    biases: Sequence[Tensor | None] = bias or [None] * len(weight)
    require(len(biases) == len(weight), f"there are {len(biases)} biases but {len(weight)} weights")
    require(all(each.dtype == x[0].dtype for each in x), "every group must have the same dtype")
    return zip(x, weight, biases, strict=True)


def new_outputs(products: list[Product], stacked: bool) -> list[Tensor]:
    first = products[0]
    if not stacked:
        return [product.new_output(first.x1.dtype) for product in products]
    for product in products:
        checks.dimensions("x", product.x1, 2)
        require(product.n == first.n, f"a single output needs one n, not {first.n} and {product.n}")
    return [first.x1.new_empty(sum(product.m for product in products), first.n)]


def output_parts(products: list[Product], outputs: list[Tensor]) -> Sequence[Tensor]:
    """Each product's part of the outputs, as a matrix."""
    if len(outputs) == len(products):
        return [output.flatten(0, -2) for output in outputs]
    return list(outputs[0].split([product.m for product in products]))
