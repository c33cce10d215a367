"""A denoiser made of any module from token ids to logits. Its attention is tested, and never assumed."""

import inspect
import logging
from typing import Any

import torch
from torch import Tensor, nn

from dllm_runner.diffusion.queries import BlockGrid
from dllm_runner.errors import UserError, explain
from dllm_runner.models.padded import PaddedDenoiser
from dllm_runner.wording import flag


class OwnClass(PaddedDenoiser):
    @torch.no_grad()
    def __init__(self, network: nn.Module, pad_id: int, *, is_bidirectional: bool) -> None:
        super().__init__(network, network)
        self._pad_id, self._checked = pad_id, set[BlockGrid]()
        parameters = inspect.signature(network.forward).parameters
        self._takes_mask = "attention_mask" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self.vocabulary = self._run_body([[1, 2]]).shape[-1]
        if is_bidirectional:  # Block-causal sequences are batched only at equal lengths.
            self._allow_padding_if_hidden()
            if not self._sees(7, 8, None):
                logging.getLogger(__name__).warning(
                    "In %s no token sees those after it, so it is unlikely to be a diffusion model.",
                    type(network).__name__,
                )

    @property
    def working_bytes_per_token(self) -> int:
        return 8 * self.vocabulary + 2**16  # It makes logits for every position.

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden

    def _call(self, ids: Tensor, real: Tensor, grid: BlockGrid | None) -> Tensor:
        name, mask = type(self.network).__name__, real
        if grid:
            self._check_blocks(grid)
            positions = torch.arange(ids.shape[1], device=ids.device)
            hidden = positions >= grid.stop_of(positions)[:, None]
            mask = torch.where(hidden, -torch.inf, 0).to(self.dtype).expand(len(ids), 1, -1, -1)
        try:
            output: Any = self.network(ids, attention_mask=mask) if self._takes_mask else self.network(ids)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise UserError(
                f"{name} fails on token ids ({explain(error)}). It must take them as [batch, length]."
            ) from error
        logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != ids.shape:
            raise UserError(f"{name} must return logits of shape [batch, length, vocabulary], alone or as `.logits`.")
        return logits

    def _check_blocks(self, grid: BlockGrid) -> None:
        if grid not in self._checked:
            self._checked.add(grid)
            bound = grid.stop_of(0)
            if self._sees(bound - 1, bound, grid) or (bound > 1 and not self._sees(0, bound - 1, grid)):
                raise UserError(
                    f"{type(self.network).__name__} does not attend in causal blocks of {grid.length}, even when given "
                    f"that mask. Use the {flag('block_length')} that it is built for, or {flag('attention', 'full')}."
                )

    def _sees(self, position: int, other: int, grid: BlockGrid | None) -> bool:
        """Whether the logits at one position change with the token at another."""
        tokens = [10 + at % 16 for at in range(other + 2)]
        changed = [30 if at == other else token for at, token in enumerate(tokens)]
        first, second = (self._run_body([ids], grid)[0, position].float() for ids in (tokens, changed))
        return bool((first - second).norm() > 1e-6 * first.norm())
