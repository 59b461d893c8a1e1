"""Finds what is wrong with workbooks, without starting a rank."""
