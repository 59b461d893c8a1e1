"""Draws cases until one fails, and shrinks it."""
