"""The public interface for writing a sampler. docs/samplers.md is the guide."""

from dllm_runner.diffusion.canvas import Canvas, Passes
from dllm_runner.diffusion.inside import Layer
from dllm_runner.diffusion.sampling import Sampling
from dllm_runner.diffusion.schedule import even_quota
from dllm_runner.models.denoiser import upload
from dllm_runner.samplers.plain import scheduled_quota
from dllm_runner.samplers.step import Step, declare

__all__ = ["Canvas", "Layer", "Passes", "Sampling", "Step", "declare", "even_quota", "scheduled_quota", "upload"]
