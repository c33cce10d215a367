"""Llama, Qwen2 and Qwen3 as denoisers: transformers' own layers, with our packed attention in place of theirs."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import chain
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from dllm_runner.families.family import Architecture
from dllm_runner.models.attention import Packing, packing_for
from dllm_runner.models.denoiser import Cache, Feed, LayeredDenoiser, upload
from dllm_runner.patching import patched

_ATTENTION = "dllm_packed"


def _attend(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    _mask: None,
    *,
    packing: Packing,
    kept: Tensor | None,
    **_: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, head width] in, and [1, tokens, heads, head width] out."""
    queries, keys, values = (heads[0].transpose(0, 1) for heads in (queries, keys, values))
    return packing.attend(queries, keys, values, kept)[None], None


transformers.AttentionInterface.register(_ATTENTION, _attend)


def build_borrowed(shape: Architecture) -> nn.Module:
    """The layers, without storage."""
    settings = deepcopy(shape.transformers_config or {}) | {
        "vocab_size": shape.vocabulary,
        "tie_word_embeddings": False,
    }
    config = transformers.AutoConfig.for_model(**settings, bos_token_id=None, eos_token_id=None)
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)
    network.model.rotary_emb = type(network.model.rotary_emb)(config)  # No checkpoint holds its frequencies.
    if shape.tied_head:
        network.lm_head.weight = network.model.embed_tokens.weight
    return network.eval()


class BorrowedLayers(LayeredDenoiser):
    def __init__(self, network: Any, shape: Architecture) -> None:
        self._body, self._head = network.model, network.lm_head
        devices = [next(layer.input_layernorm.parameters()).device for layer in self._body.layers]
        super().__init__(network, self._body.embed_tokens, shape, devices)
        self._head_device = next(self._head.parameters(), self._body.norm.weight).device

    def encode(self, feeds: Sequence[Feed], cache: Cache | None = None) -> Tensor:
        ids = np.fromiter(chain.from_iterable(feed.tokens for feed in feeds), dtype=np.int64)
        hidden = self._body.embed_tokens(upload(ids, self.device))[None]  # [1, tokens, width]
        with patched(self._body.config, _attn_implementation_internal=_ATTENTION):
            for index, (layer, device) in enumerate(zip(self._body.layers, self._devices, strict=True)):
                if index == 0 or device != hidden.device:
                    hidden, packing = hidden.to(device), packing_for(feeds, device)
                    angles = self._body.rotary_emb(hidden, packing.positions()[None])
                kept = cache[index] if cache else None
                hidden = layer(hidden, attention_mask=None, position_embeddings=angles, packing=packing, kept=kept)
        wanted = hidden[0, packing.wanted_rows()].to(self._body.norm.weight.device)
        return self._body.norm(wanted).to(self._head_device)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)
