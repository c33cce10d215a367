"""Benchmark text-diffusion language models on lm-eval."""

__version__ = "1.0.0"
