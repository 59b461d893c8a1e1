from cann_ops_transformer.ops.mega_moe import get_symm_buffer_for_mega_moe, mega_moe
from cann_ops_transformer.ops.quant_reduce import quant_all_reduce, quant_reduce_scatter

__all__ = ["get_symm_buffer_for_mega_moe", "mega_moe", "quant_all_reduce", "quant_reduce_scatter"]
