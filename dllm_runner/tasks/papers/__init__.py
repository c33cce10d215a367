"""Benchmarks as a paper ran them, with the authors' data, instruction and metric. A sound metric is reported too."""
