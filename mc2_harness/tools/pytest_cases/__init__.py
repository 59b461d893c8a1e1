"""Runs the cases of a pytest session in as few launches as their flags allow."""
