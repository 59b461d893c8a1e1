"""Checks a server, its install and this tool on it, and says what to do about each problem."""
