"""Tensors in, findings out."""
