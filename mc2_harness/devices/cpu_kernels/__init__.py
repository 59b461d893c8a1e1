"""Fused kernels on gloo with torch_npu's schemas. They share no maths with the goldens."""
