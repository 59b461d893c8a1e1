"""Splits a night's work between groups of servers."""
