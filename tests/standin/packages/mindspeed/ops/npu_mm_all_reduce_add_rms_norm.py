import torch
from standin_cann.extension import call, registered

ARGUMENTS = (
    "Tensor x1, Tensor x2, Tensor residual, Tensor gamma, str hcom, str reduce_op, float epsilon, "
    "Tensor? bias, Tensor? scale, Tensor? offset, Tensor? dequant_scale, int group_size, int comm_turn"
)


def launch(*arguments):
    """The dtypes choose the symbol. With one output, it is one that works in place."""
    x1, x2, residual, gamma, hcom, reduce_op, epsilon, bias, scale, offset, dequant_scale, *rest = arguments
    group_size, comm_turn, outputs = rest
    kind, scales, last = "", [], []
    if x1.dtype == torch.int8:
        kind, scales = "Quant", [dequant_scale]
    elif x2.dtype == torch.int8:
        kind, scales, last = "WeightQuant", [scale, offset], [group_size]
    symbol = f"aclnn{'Inplace' * (len(outputs) == 1)}{kind}MatmulAllReduceAddRmsNorm"
    call(
        symbol,
        x1,
        x2,
        bias,
        *scales,
        residual,
        gamma,
        epsilon,
        hcom,
        reduce_op,
        comm_turn,
        1,
        *last,
        *outputs,
    )


def with_keywords(operator):
    def entry(
        x1,
        x2,
        residual,
        gamma,
        hcom,
        *,
        reduce_op="sum",
        epsilon=1e-6,
        bias=None,
        antiquant_scale=None,
        antiquant_offset=None,
        dequant_scale=None,
        antiquant_group_size=0,
        comm_turn=0,
    ):
        scales = antiquant_scale, antiquant_offset, dequant_scale
        return operator(
            x1, x2, residual, gamma, hcom, reduce_op, epsilon, bias, *scales, antiquant_group_size, comm_turn
        )

    return entry


npu_mm_all_reduce_add_rms_norm = with_keywords(
    registered(
        f"mindspeed::npu_mm_all_reduce_add_rms_norm({ARGUMENTS}) -> (Tensor, Tensor)",
        lambda _x1, _x2, residual, *_: tuple(residual.new_empty(residual.shape) for _ in range(2)),
        launch,
    )
)
