"""DiffusionGemma's sampler. A block starts as random tokens, and a step keeps its surest draws and redraws the rest."""

import torch
from torch import Tensor

from dllm_runner.diffusion.sampling import Sampling


class UniformBlock:
    """The random numbers are drawn in transformers' order, so a seed gives the reply that it gives there."""

    def __init__(self, options: Sampling, vocabulary: int, generator: torch.Generator) -> None:
        self._options, self._vocabulary, self._generator = options, vocabulary, generator
        self.tokens = self._noise()  # The next pass's input.
        self.tempered: Tensor | None = None  # The last pass's logits.
        self.guess = self.tokens  # The block, were it to end now.
        self.confidences = torch.zeros_like(self.tokens, dtype=torch.float32)
        self.unchanged_for = torch.zeros_like(self.tokens)  # By position, in steps.
        self._steps_left = options.steps_per_block

    def step(self, logits: Tensor) -> bool:
        """Takes [block, vocabulary] in float32, and says whether the block is done."""
        options = self._options
        assert options.t_min is not None and options.t_max is not None
        assert options.entropy_bound is not None and options.confidence_threshold is not None
        share = torch.tensor(self._steps_left, dtype=torch.float32) / options.steps_per_block
        tempered = logits / (options.t_min + (options.t_max - options.t_min) * share)
        probabilities = tempered.softmax(-1)
        drawn = torch.multinomial(probabilities, 1, generator=self._generator)[:, 0]
        entropies, order = torch.special.entr(probabilities).sum(-1).sort()
        kept = torch.empty_like(order, dtype=torch.bool)
        kept[order] = entropies.cumsum(0) - entropies <= options.entropy_bound
        self.tokens = drawn.where(kept, self._noise())

        self.confidences, guess = probabilities.max(-1)
        self.unchanged_for = (self.unchanged_for + 1) * (guess == self.guess) * (self.tempered is not None)
        self.guess, self.tempered, self._steps_left = guess, tempered, self._steps_left - 1
        is_stable = self.unchanged_for.min() >= (options.stability_threshold or 0)
        return not self._steps_left or bool(is_stable & (entropies.mean() < options.confidence_threshold))

    def _noise(self) -> Tensor:
        size = (self._options.block_length,)
        return torch.randint(self._vocabulary, size, generator=self._generator, device=self._generator.device)
