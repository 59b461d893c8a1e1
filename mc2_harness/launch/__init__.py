"""Runs a callable on ranks, and survives what it does."""
