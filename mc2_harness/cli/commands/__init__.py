"""One module per subcommand, named after it.

Its docstring is its help. It defines `add_arguments(parser)` and `run(args) -> int`, the exit status,
and imports what is heavy inside `run`, so that `--help` stays quick.
"""
