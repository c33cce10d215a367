"""DiffusionGemma through transformers' class. Its encoder reads a prefix causally, and its decoder denoises a block."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dllm_runner.diffusion.queries import Tokens
from dllm_runner.models.attention_backends import without_cudnn
from dllm_runner.models.denoiser import Cache, Denoiser, Feed, upload


class Noisy(NamedTuple):
    """One request's input to a pass."""

    prefix: Any  # What `read` returned.
    tokens: Tensor  # [block]
    last_logits: Tensor | None  # [block, vocabulary], tempered. None on a block's first step.


class EncoderDecoder(Denoiser):
    def __init__(self, network: Any) -> None:
        super().__init__(network, network.get_input_embeddings())
        self._model, self._kinds = network, network.config.text_config.layer_types

    @property
    def working_bytes_per_token(self) -> int:
        return 20 * self.vocabulary  # The previous pass's logits, their softmax, and the new logits.

    def encode(self, feeds: Sequence[Feed], cache: Cache | None = None) -> Tensor:
        raise NotImplementedError("It has no masks to predict. engine/uniform.py drives `read` and `denoise`.")

    def read(self, tokens: Tokens, prefix: Any = None) -> Any:
        """Appends tokens to a prefix, and returns the keys and values of the whole."""
        encoder = self._model.model.encoder.language_model
        with without_cudnn():
            return encoder(input_ids=upload(tokens, self.device)[None], cache=prefix).cache

    def denoise(self, batch: Sequence[Noisy]) -> Tensor:
        """Hidden states of [requests, block, width]. All blocks have one length. Prefixes are padded on the left."""
        tokens, layers, masks = torch.stack([item.tokens for item in batch]), [], {}
        for kind, kept in zip(self._kinds, zip(*(item.prefix.layers for item in batch), strict=True), strict=True):
            longest = max(layer.keys.shape[2] for layer in kept)
            gaps = [longest - layer.keys.shape[2] for layer in kept]
            keys, values = (
                torch.cat(
                    [
                        functional.pad(getattr(layer, part), (0, 0, gap, 0))
                        for layer, gap in zip(kept, gaps, strict=True)
                    ]
                )
                for part in ("keys", "values")
            )
            layers.append(SimpleNamespace(keys=keys, values=values))
            columns = torch.arange(longest + tokens.shape[1], device=self.device)
            masks[kind] = torch.where(columns < upload(gaps, self.device)[:, None, None, None], -torch.inf, 0).to(
                self.dtype
            )
        blank = torch.zeros((), dtype=self.dtype, device=self.device).expand(tokens.shape[1], self.vocabulary)
        starts = upload([item.prefix.get_seq_length() for item in batch], self.device)
        last_logits = torch.stack([blank if item.last_logits is None else item.last_logits for item in batch])
        with without_cudnn():
            return self._model.model.decoder(
                decoder_input_ids=tokens,
                cache=SimpleNamespace(layers=layers, is_compileable=False),
                self_conditioning_logits=last_logits,
                self_conditioning_mask=upload([item.last_logits is not None for item in batch], self.device),
                decoder_attention_mask=masks,
                decoder_position_ids=starts[:, None] + torch.arange(tokens.shape[1], device=self.device),
            ).last_hidden_state

    def logits(self, hidden: Tensor) -> Tensor:
        cap = self._model.final_logit_softcapping
        return (self._model.lm_head(hidden).float() / cap).tanh().mul(cap).to(self.device)
