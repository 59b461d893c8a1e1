"""Runs cases from Python, in a new process."""
