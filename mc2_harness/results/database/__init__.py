"""Keeps runs in SQLite or MySQL, and answers questions about their history."""
