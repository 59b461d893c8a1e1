"""Quantised grouped matmuls beside an uneven all-to-all."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2_harness.devices.cpu_kernels import checks
from mc2_harness.devices.cpu_kernels.checks import HALF, one_of
from mc2_harness.devices.cpu_kernels.products import Product
from mc2_harness.devices.cpu_kernels.quantised import GivenTensor, Operands
from mc2_harness.tensors.formats import E8M0, FP32
from op_class.all_to_all_v.cpu_kernels import Experts, SharedExpert, check_axes

_PER_TENSOR, _MX = 1, 6


def npu_alltoallv_quant_gmm(
    gmm_x: Tensor,
    gmm_weight: Tensor,
    gmm_x_scale: Tensor,
    gmm_weight_scale: Tensor,
    hcom: str,
    ep_world_size: int,
    send_counts: list[int],
    recv_counts: list[int],
    gmm_y_dtype: int,
    *,
    send_counts_tensor: Tensor | None = None,
    recv_counts_tensor: Tensor | None = None,
    mm_x: Tensor | None = None,
    mm_weight: Tensor | None = None,
    mm_x_scale: Tensor | None = None,
    mm_weight_scale: Tensor | None = None,
    gmm_x_quant_mode: int | None = None,
    gmm_weight_quant_mode: int | None = None,
    mm_x_quant_mode: int | None = None,
    mm_weight_quant_mode: int | None = None,
    permute_out_flag: bool = False,
    group_size: list[int] | None = None,
    gmm_x_dtype: int | None = None,
    gmm_weight_dtype: int | None = None,
    gmm_x_scale_dtype: int | None = None,
    gmm_weight_scale_dtype: int | None = None,
    mm_x_dtype: int | None = None,
    mm_weight_dtype: int | None = None,
    mm_x_scale_dtype: int | None = None,
    mm_weight_scale_dtype: int | None = None,
    mm_y_dtype: int | None = None,
    comm_mode: str | None = None,
) -> Iterator[tuple[Tensor, Tensor | None, Tensor | None]]:
    """Rows travel with their MX scales. A per-tensor scale is the receiver's own."""
    checks.absent("yet", send_counts_tensor=send_counts_tensor, recv_counts_tensor=recv_counts_tensor)
    group = checks.communicator(hcom, ep_world_size, comm_mode)
    x = _Scaled("gmm_x", gmm_x, gmm_x_scale, gmm_x_quant_mode, gmm_x_dtype, gmm_x_scale_dtype)
    weight = _Scaled(
        "gmm_weight",
        gmm_weight,
        gmm_weight_scale,
        gmm_weight_quant_mode,
        gmm_weight_dtype,
        gmm_weight_scale_dtype,
    )
    experts = _experts(x, weight, group_size, gmm_y_dtype, send_counts, recv_counts, group)
    shared = _shared_expert(
        _Scaled("mm_x", mm_x, mm_x_scale, mm_x_quant_mode, mm_x_dtype, mm_x_scale_dtype),
        _Scaled(
            "mm_weight",
            mm_weight,
            mm_weight_scale,
            mm_weight_quant_mode,
            mm_weight_dtype,
            mm_weight_scale_dtype,
        ),
        group_size,
        mm_y_dtype,
    )
    experts.check_dispatch(shared)
    permuted = gmm_x.new_empty(sum(recv_counts), gmm_x.shape[1])
    yield experts.y, shared.y, permuted if permute_out_flag else None
    rows = x.as_rows()
    arrived = rows.new_empty(len(permuted), rows.shape[1])
    experts.dispatch(rows, arrived)
    permuted.view(torch.uint8).copy_(arrived[:, : permuted.shape[1]])
    shared.fill()


def npu_quant_gmm_alltoallv(
    gmm_x: Tensor,
    gmm_weight: Tensor,
    gmm_x_scale: Tensor,
    gmm_weight_scale: Tensor,
    hcom: str,
    ep_world_size: int,
    send_counts: list[int],
    recv_counts: list[int],
    gmm_y_dtype: int,
    *,
    send_counts_tensor: Tensor | None = None,
    recv_counts_tensor: Tensor | None = None,
    mm_x: Tensor | None = None,
    mm_weight: Tensor | None = None,
    mm_x_scale: Tensor | None = None,
    mm_weight_scale: Tensor | None = None,
    comm_quant_scale: Tensor | None = None,
    gmm_x_quant_mode: int | None = None,
    gmm_weight_quant_mode: int | None = None,
    mm_x_quant_mode: int | None = None,
    mm_weight_quant_mode: int | None = None,
    comm_quant_mode: int | None = None,
    group_size: list[int] | None = None,
    gmm_x_dtype: int | None = None,
    gmm_weight_dtype: int | None = None,
    gmm_x_scale_dtype: int | None = None,
    gmm_weight_scale_dtype: int | None = None,
    mm_x_dtype: int | None = None,
    mm_weight_dtype: int | None = None,
    mm_x_scale_dtype: int | None = None,
    mm_weight_scale_dtype: int | None = None,
    comm_quant_dtype: int | None = None,
    mm_y_dtype: int | None = None,
    comm_mode: str | None = None,
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Multiplies each local expert's rows, and sends the 16-bit products home."""
    checks.absent("yet", send_counts_tensor=send_counts_tensor, recv_counts_tensor=recv_counts_tensor)
    checks.absent("yet", comm_quant_scale=comm_quant_scale, comm_quant_mode=comm_quant_mode or None)
    group = checks.communicator(hcom, ep_world_size, comm_mode)
    x = _Scaled("gmm_x", gmm_x, gmm_x_scale, gmm_x_quant_mode, gmm_x_dtype, gmm_x_scale_dtype)
    weight = _Scaled(
        "gmm_weight",
        gmm_weight,
        gmm_weight_scale,
        gmm_weight_quant_mode,
        gmm_weight_dtype,
        gmm_weight_scale_dtype,
    )
    experts = _experts(x, weight, group_size, gmm_y_dtype, send_counts, recv_counts, group)
    shared = _shared_expert(
        _Scaled("mm_x", mm_x, mm_x_scale, mm_x_quant_mode, mm_x_dtype, mm_x_scale_dtype),
        _Scaled(
            "mm_weight",
            mm_weight,
            mm_weight_scale,
            mm_weight_quant_mode,
            mm_weight_dtype,
            mm_weight_scale_dtype,
        ),
        group_size,
        mm_y_dtype,
    )
    experts.check_combine(shared)
    yield experts.y, shared.y
    experts.combine(x.as_rows())
    shared.fill()


class _Scaled(NamedTuple):
    """An operand and its scale, as they were passed."""

    name: str
    codes: Tensor | None
    scale: Tensor | None
    mode: int | None
    dtype: int | None
    scale_dtype: int | None

    def given(self) -> tuple[GivenTensor, GivenTensor]:
        one_of(f"{self.name}_quant_mode", self.mode, _PER_TENSOR, _MX)
        scale = GivenTensor(f"{self.name}_scale", self.scale, self.scale_dtype)
        scale.typed(E8M0 if self.mode == _MX else FP32)
        if self.mode == _PER_TENSOR:
            checks.shaped(scale.name, scale.needed(), (1,))
        return GivenTensor(self.name, self.codes, self.dtype), scale

    def tensors(self) -> tuple[Tensor, Tensor]:
        codes, scale = self.given()
        return codes.needed(), scale.needed()

    def as_rows(self) -> Tensor:
        """The bytes of each row, followed by those of its MX scales."""
        codes, scale = self.tensors()
        rows = codes.view(torch.uint8)
        return torch.cat([rows, scale.flatten(1)], 1) if self.mode == _MX else rows

    def with_rows(self, rows: Tensor) -> "_Scaled":
        """The inverse of `as_rows`, for any rank's rows."""
        codes, scale = self.tensors()
        width = codes.shape[1]
        scale = rows[:, width:].unflatten(1, (-1, 2)) if self.mode == _MX else scale
        return self._replace(codes=rows[:, :width].contiguous().view(codes.dtype), scale=scale)

    def of_expert(self, expert: int) -> "_Scaled":
        codes, scale = self.tensors()
        return self._replace(codes=codes[expert], scale=scale[expert] if self.mode == _MX else scale)


def _product(x: _Scaled, weight: _Scaled, sizes: list[int] | None) -> Product:
    one_of(f"{weight.name}_quant_mode", weight.mode, x.mode)
    (left, left_scale), (right, right_scale) = x.given(), weight.given()
    return Operands(left, right, left_scale, right_scale, None, sizes, routed=True).product(
        float_bias_first=False
    )


def _experts(
    x: _Scaled,
    weight: _Scaled,
    sizes: list[int] | None,
    y_dtype: int,
    sent: list[int],
    received: list[int],
    group: ProcessGroup,
) -> Experts:
    weights, scales = weight.tensors()
    check_axes(x.tensors()[0], weights)
    count = weights.shape[0]
    checks.require(weight.mode != _MX or scales.shape[0] == count, "each expert needs its own MX scales")

    def product(rows: Tensor, expert: int) -> Product:
        return _product(x.with_rows(rows), weight.of_expert(expert), sizes)

    dtype = checks.named_format("gmm_y_dtype", y_dtype, HALF).stored
    return Experts(_product(x, weight.of_expert(0), sizes), product, count, dtype, sent, received, group)


def _shared_expert(x: _Scaled, weight: _Scaled, sizes: list[int] | None, y_dtype: int | None) -> SharedExpert:
    if x.codes is None and weight.codes is None:
        return SharedExpert(None, torch.float16)
    if y_dtype is None:
        raise checks.Refusal("mm_y_dtype is needed with a shared expert")
    return SharedExpert(_product(x, weight, sizes), checks.named_format("mm_y_dtype", y_dtype, HALF).stored)
