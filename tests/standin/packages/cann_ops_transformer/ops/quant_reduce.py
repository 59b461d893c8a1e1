import torch
import torch.distributed as dist
from standin_cann.extension import call, communicator_name, registered

OUTPUT_DTYPES = {5: torch.float16, 6: torch.float32, 15: torch.bfloat16, None: torch.bfloat16}


def quant_all_reduce(
    x, scales, hcom, world_size, *, reduce_op="sum", output_dtype=None, x_dtype=None, scales_dtype=None
):
    """The window is on the default process group, whatever `hcom` names. No graph can hold the first call."""
    if world_size != dist.get_world_size():
        raise RuntimeError(f"world_size is {world_size}, but the default group has {dist.get_world_size()}")
    y = x.new_empty(x.shape, dtype=OUTPUT_DTYPES[output_dtype])
    group = communicator_name(dist.group.WORLD)
    call("aclnnQuantAllReduce", (x, x_dtype), (scales, scales_dtype), group, reduce_op, y)
    return y


def _allocate_share(x, _scales, _hcom, world_size, _reduce_op, output_dtype, _x_dtype, _scales_dtype):
    return x.new_empty(
        x.flatten(0, -2).shape[0] // world_size, x.shape[-1], dtype=OUTPUT_DTYPES[output_dtype]
    )


def _launch_share(x, scales, hcom, _world_size, reduce_op, _output_dtype, x_dtype, scales_dtype, y):
    call("aclnnQuantReduceScatter", (x, x_dtype), (scales, scales_dtype), hcom, reduce_op, y)


_reduce_scatter = registered(
    "cann_ops_transformer::quant_reduce_scatter(Tensor x, Tensor scales, str hcom, int world_size, "
    "str reduce_op, int? output_dtype, int? x_dtype, int? scales_dtype) -> Tensor",
    _allocate_share,
    _launch_share,
)


def quant_reduce_scatter(
    x, scales, hcom, world_size, *, reduce_op="sum", output_dtype=None, x_dtype=None, scales_dtype=None
):
    return _reduce_scatter(x, scales, hcom, world_size, reduce_op, output_dtype, x_dtype, scales_dtype)
