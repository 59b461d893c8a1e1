"""The unfused cpu kernels, and the parts that the families build fused ones from.

They have torch_npu's schemas, and share no code with the goldens.
"""
