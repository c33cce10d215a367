"""Scores generated code: extracts the program from a reply, and runs it against its tests in a sandbox."""
