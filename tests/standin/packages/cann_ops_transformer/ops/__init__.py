from cann_ops_transformer.ops.quant_reduce import quant_all_reduce, quant_reduce_scatter

__all__ = ["quant_all_reduce", "quant_reduce_scatter"]
