"""Any transformers masked language model as a denoiser."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dllm_runner.diffusion.queries import BlockGrid
from dllm_runner.models import modern_bert
from dllm_runner.models.attention_backends import without_cudnn
from dllm_runner.models.denoiser import Cache, Feed
from dllm_runner.models.padded import PaddedDenoiser
from dllm_runner.patching import patched


class MaskedLM(PaddedDenoiser):
    def __init__(self, network: Any, pad_id: int) -> None:
        super().__init__(network, network.get_input_embeddings())
        self._model, self._body, self._pad_id = network, network.base_model, pad_id
        with torch.no_grad(), without_cudnn():
            ids = torch.arange(1, 9, device=self.device)[None]
            self._body_output = self._body(input_ids=ids)
            self._allow_padding_if_hidden()
        self._packs = modern_bert.can_pack(self._body)

    @property
    def working_bytes_per_token(self) -> int:
        return 4 * 32 * self._body_output[0].shape[-1]

    def encode(self, feeds: Sequence[Feed], cache: Cache | None = None) -> Tensor:
        return modern_bert.encode_packed(self._body, feeds) if self._packs else super().encode(feeds, cache)

    def logits(self, hidden: Tensor) -> Tensor:
        # Each model class assembles its head in its own way. Running the whole model, with the body's answer given
        # in advance, works for all of them.
        given = replace(self._body_output, last_hidden_state=hidden[None])
        placeholder = torch.zeros(1, len(hidden), dtype=torch.long, device=self.device)
        with (
            patched(self._body, forward=lambda *_, **__: given),
            # No attention runs here, but under flash-attn an older ModernBERT would pad the rows again.
            patched(self._model.config, _attn_implementation_internal="eager"),
        ):
            # The class's forward, since a trainer wraps the instance's in mixed precision.
            return type(self._model).forward(self._model, input_ids=placeholder).logits[0]

    def _call(self, ids: Tensor, real: Tensor, grid: BlockGrid | None) -> Tensor:
        return self._body(input_ids=ids, attention_mask=real)[0]
