"""Columns, checks and cases that several families use. No operator is here."""
