"""Describes the operators."""
