"""Benchmark text-diffusion language models on lm-eval."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "2.0.0"

# Imported on first use, so that `--help` does not wait for torch.
_EXPORTS = {
    "evaluate": "run.evaluate",
    "generate": "run.generate",
    "load_samples": "report.frames",
    "load_scores": "report.frames",
    "DiffusionLM": "integrations.lm_eval_model",
    "ReplicaError": "errors",
    "Stopped": "errors",
    "TaskError": "errors",
    "UserError": "errors",
}
__all__ = [
    "DiffusionLM",
    "ReplicaError",
    "Stopped",
    "TaskError",
    "UserError",
    "evaluate",
    "generate",
    "load_samples",
    "load_scores",
]

if TYPE_CHECKING:
    from dllm_runner.errors import ReplicaError, Stopped, TaskError, UserError
    from dllm_runner.integrations.lm_eval_model import DiffusionLM
    from dllm_runner.report.frames import load_samples, load_scores
    from dllm_runner.run.evaluate import evaluate
    from dllm_runner.run.generate import generate


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)
