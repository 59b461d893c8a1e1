"""Writes cases from an operator's declarations."""
