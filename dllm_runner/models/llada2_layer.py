"""LLaDA2's layer. transformers has its parts, but no class with its weights' names and one matrix for q, k and v."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

from dllm_runner.families.family import Architecture
from dllm_runner.models.attention import Packing


class _Attention(nn.Module):
    def __init__(self, qwen3: Any, shape: Architecture) -> None:
        super().__init__()
        self._shape = shape
        self.query_key_value = nn.Linear(shape.width, (shape.heads + 2 * shape.kv_heads) * shape.head_width, bias=False)
        self.query_layernorm, self.key_layernorm, self.dense = qwen3.q_norm, qwen3.k_norm, qwen3.o_proj

    def forward(self, hidden: Tensor, angles: tuple[Tensor, Tensor], packing: Packing, kept: Tensor | None) -> Tensor:
        shape, turning = self._shape, self._shape.rotary_width
        heads = self.query_key_value(hidden).unflatten(-1, (-1, shape.head_width))  # [1, tokens, heads, head width]
        queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=2)
        normed = self.query_layernorm(queries), self.key_layernorm(keys)
        turned = apply_rotary_pos_emb(*(part[..., :turning] for part in normed), *angles, unsqueeze_dim=2)
        queries, keys = (
            torch.cat([new, old[..., turning:]], dim=-1)[0] for new, old in zip(turned, normed, strict=True)
        )
        return self.dense(packing.attend(queries, keys, values[0].contiguous(), kept).flatten(1))[None]


class LLaDA2Layer(nn.Module):
    def __init__(self, qwen3: Any, shape: Architecture) -> None:
        super().__init__()
        self.input_layernorm, self.attention = qwen3.input_layernorm, _Attention(qwen3.self_attn, shape)
        self.post_attention_layernorm, self.mlp = qwen3.post_attention_layernorm, qwen3.mlp

    def forward(
        self,
        hidden: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        packing: Packing,
        kept: Tensor | None,
        **_: Any,
    ) -> Tensor:
        hidden = hidden + self.attention(self.input_layernorm(hidden), position_embeddings, packing, kept)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))
