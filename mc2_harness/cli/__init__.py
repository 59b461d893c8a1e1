"""Flags and subcommands: the only layer that prints or chooses an exit status."""
