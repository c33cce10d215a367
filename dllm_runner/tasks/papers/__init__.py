"""Benchmarks as a paper ran them: the authors' data, instruction and metric, with a sound metric beside it."""
