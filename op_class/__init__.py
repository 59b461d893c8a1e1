"""The operators under test."""
