"""The public interface for writing a sampler. docs/samplers.md is the guide."""

from dllm_runner.diffusion.canvas import Canvas, Passes
from dllm_runner.diffusion.sampling import Sampling
from dllm_runner.diffusion.schedule import even_quota
from dllm_runner.samplers.step import Step, declare

__all__ = ["Canvas", "Passes", "Sampling", "Step", "declare", "even_quota"]
