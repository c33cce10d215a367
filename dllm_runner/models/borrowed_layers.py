"""Llama, Qwen2 and Qwen3 as denoisers: transformers' own layers, with our packed attention in place of theirs."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from dllm_runner.families.family import Architecture
from dllm_runner.models.attention import Packing, packing_for
from dllm_runner.models.denoiser import Cache, Feed, LayeredDenoiser
from dllm_runner.models.experts import Mixture
from dllm_runner.models.llada2_layer import LLaDA2Layer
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
        body = network.model
        for layer in body.layers[shape.routing.dense_layers :] if shape.routing else ():
            layer.mlp = Mixture(shape.width, shape.routing)  # type: ignore[arg-type]
        if shape.rotary_width:
            body.layers = nn.ModuleList(LLaDA2Layer(layer, shape) for layer in body.layers)
    turning = transformers.AutoConfig.for_model(**settings | {"head_dim": shape.rotary_width or shape.head_width})
    body.rotary_emb = type(body.rotary_emb)(turning)  # No checkpoint holds its frequencies.
    embedding = body.embed_tokens
    name = shape.names.embedding.removeprefix("model.")  # It stays first, where `spread_layers` starts.
    body._modules = {name if key == "embed_tokens" else key: layer for key, layer in body._modules.items()}
    if shape.tied_head:
        network.lm_head.weight = embedding.weight
    return network.eval()


class BorrowedLayers(LayeredDenoiser):
    def __init__(self, network: Any, shape: Architecture) -> None:
        self._body, self._head = network.model, network.lm_head
        devices = [next(layer.input_layernorm.parameters()).device for layer in self._body.layers]
        self._embedding = network.get_submodule(shape.names.embedding)
        super().__init__(network, self._embedding, shape, devices)
        self._head_device = next(self._head.parameters(), self._body.norm.weight).device

    def encode(self, feeds: Sequence[Feed], cache: Cache | None = None) -> Tensor:
        packing = packing_for(feeds, self.device, one_call=self.attends_in_one_call)
        hidden = self._embedding(packing.ids)[None]  # [1, tokens, width]
        with patched(self._body.config, _attn_implementation_internal=_ATTENTION):
            for index, (layer, device) in enumerate(zip(self._body.layers, self._devices, strict=True)):
                if index == 0 or device != hidden.device:
                    hidden, packing = hidden.to(device), packing.to(device)
                    angles = self._body.rotary_emb(hidden, packing.positions[None])
                kept = cache[index] if cache else None
                hidden = layer(hidden, attention_mask=None, position_embeddings=angles, packing=packing, kept=kept)
        wanted = hidden[0, packing.wanted_rows].to(self._body.norm.weight.device)
        return self._body.norm(wanted).to(self._head_device)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)
