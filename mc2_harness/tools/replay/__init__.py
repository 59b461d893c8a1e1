"""Saved tensors as a source of cases."""
