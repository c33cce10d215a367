"""Scoring generated code: the sanitiser and the sandbox."""
