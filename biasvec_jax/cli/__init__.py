"""The command line. Each command is a module with a frozen dataclass `Options` and a function `run`.

Commands import JAX and other slow modules inside `run`, so that `--help` and `status` respond at once.
"""
