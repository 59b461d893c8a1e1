"""Workbooks in, typed and validated rows out."""
