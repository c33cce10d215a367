"""The `experimental` option: speed-ups for a GPU that are proved on the CPU, and stay off until a card has run them."""

from collections.abc import Collection

from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.models.denoiser import Denoiser, LayeredDenoiser
from dllm_runner.models.graphs import Graphs
from dllm_runner.models.placement import EXPERIMENTS
from dllm_runner.models.transformer import Transformer


def experiments_for(checkpoint: Checkpoint) -> tuple[str, ...]:
    family, shape = checkpoint.family, checkpoint.architecture
    if shape and not shape.transformers_config:
        return EXPERIMENTS
    if family.transformers_class:
        return ()
    return ("overlap", "attention") if shape and not family.block_causal else ("overlap",)


def with_experiments(denoiser: Denoiser, names: Collection[str]) -> Denoiser:
    denoiser.overlaps_passes = "overlap" in names
    if isinstance(denoiser, LayeredDenoiser):
        denoiser.attends_in_one_call = "attention" in names
    if isinstance(denoiser, Transformer) and "compile" in names:
        denoiser.compile()
    if isinstance(denoiser, Transformer) and "graphs" in names:
        denoiser.encode = Graphs(denoiser).encode  # type: ignore[method-assign]
    return denoiser
