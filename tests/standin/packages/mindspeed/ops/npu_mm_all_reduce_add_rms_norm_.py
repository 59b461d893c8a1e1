import torch
from standin_cann.extension import registered

from mindspeed.ops.npu_mm_all_reduce_add_rms_norm import ARGUMENTS, launch, with_keywords

# torch 2.1 has only the private name.
_is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


def _launch(x1, x2, residual, *arguments):
    *settings, (y, norm) = arguments
    launch(x1, x2, y.copy_(residual), *settings, [norm])


_in_a_copy = registered(
    f"mindspeed::npu_mm_all_reduce_add_rms_norm_in_a_copy({ARGUMENTS}) -> (Tensor, Tensor)",
    lambda _x1, _x2, residual, *_: tuple(residual.new_empty(residual.shape) for _ in range(2)),
    _launch,
)


def _in_place(x1, x2, residual, *settings):
    """A graph holds only operators that change no input."""
    if _is_compiling():
        y, norm = _in_a_copy(x1, x2, residual, *settings)
        return residual.copy_(y), norm
    norm = residual.new_empty(residual.shape)
    launch(x1, x2, residual, *settings, [norm])
    return residual, norm


npu_mm_all_reduce_add_rms_norm_ = with_keywords(_in_place)
