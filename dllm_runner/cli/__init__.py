"""The dllm-eval command line.

A command is a module here with `add_arguments(parser)` and `run(arguments)`, which returns the exit status or None.
Its docstring is its line in the help. It imports nothing slow until it runs.
"""
