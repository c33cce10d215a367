"""Answers from something other than our engine: a model class of lm-eval, or a server."""
