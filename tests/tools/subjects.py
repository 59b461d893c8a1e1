from op_class.registry import operators

OPERATORS = operators()
ALL_REDUCE = OPERATORS["aclnnMatmulAllReduce"]
