"""LLaDA and Dream as one transformer: its shape, read from either config, and each family's names for its weights."""

from dataclasses import dataclass
from typing import Any

from dllm_runner.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Names:
    """Module paths in a checkpoint. Those after `blocks` are relative to one block."""

    embedding: str
    final_norm: str
    head: str
    blocks: str
    attention_norm: str
    query: str
    key: str
    value: str
    attention_out: str
    mlp_norm: str
    gate: str
    up: str
    down: str


LLADA_NAMES = Names(
    embedding="model.transformer.wte",
    final_norm="model.transformer.ln_f",
    head="model.transformer.ff_out",
    blocks="model.transformer.blocks",
    attention_norm="attn_norm",
    query="q_proj",
    key="k_proj",
    value="v_proj",
    attention_out="attn_out",
    mlp_norm="ff_norm",
    gate="ff_proj",
    up="up_proj",
    down="ff_out",
)
DREAM_NAMES = Names(
    embedding="model.embed_tokens",
    final_norm="model.norm",
    head="lm_head",
    blocks="model.layers",
    attention_norm="input_layernorm",
    query="self_attn.q_proj",
    key="self_attn.k_proj",
    value="self_attn.v_proj",
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    gate="mlp.gate_proj",
    up="mlp.up_proj",
    down="mlp.down_proj",
)

# Config keys that change the arithmetic, with the one value that is implemented. None stands for any false value.
_LLADA_FIXED = {
    "block_type": "llama",
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "layer_norm_with_affine": True,
    "rope": True,
    "block_group_size": 1,
    **dict.fromkeys(("alibi", "attention_layer_norm", "bias_for_layer_norm", "clip_qkv", "include_bias")),
    **dict.fromkeys(("input_emb_norm", "multi_query_attention", "scale_logits")),
}
_DREAM_FIXED = {"hidden_act": "silu", **dict.fromkeys(("use_sliding_window", "use_mrope"))}
_NEVER = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "quantization_config"))


@dataclass(frozen=True, kw_only=True)
class Architecture:
    names: Names
    width: int
    layers: int
    heads: int
    kv_heads: int
    mlp_width: int
    vocabulary: int
    qkv_bias: bool
    tied_head: bool
    norm_eps: float
    rope_theta: float
    max_length: int

    @property
    def head_width(self) -> int:
        return self.width // self.heads


def read_architecture(config: dict[str, Any]) -> Architecture:
    try:
        return _llada(config) if config["model_type"].lower() == "llada" else _dream(config)
    except KeyError as missing:
        raise UserError(f"The model's config.json lacks {missing}. Copy the file from the base model.") from None


def _llada(config: dict[str, Any]) -> Architecture:
    _refuse_others(config, _LLADA_FIXED | _NEVER)
    return Architecture(
        names=LLADA_NAMES,
        width=config["d_model"],
        layers=config["n_layers"],
        heads=config["n_heads"],
        kv_heads=config.get("n_kv_heads") or config["n_heads"],
        mlp_width=config.get("mlp_hidden_size") or config["mlp_ratio"] * config["d_model"],
        vocabulary=config.get("embedding_size") or config["vocab_size"],
        qkv_bias=bool(config.get("include_qkv_bias")),
        tied_head=config["weight_tying"],
        norm_eps=config["rms_norm_eps"],
        rope_theta=_rope_theta(config),
        max_length=config["max_sequence_length"],
    )


def _dream(config: dict[str, Any]) -> Architecture:
    _refuse_others(config, _DREAM_FIXED | _NEVER)
    return Architecture(
        names=DREAM_NAMES,
        width=config["hidden_size"],
        layers=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        kv_heads=config.get("num_key_value_heads") or config["num_attention_heads"],
        mlp_width=config["intermediate_size"],
        vocabulary=config["vocab_size"],
        qkv_bias=True,
        tied_head=bool(config.get("tie_word_embeddings")),
        norm_eps=config["rms_norm_eps"],
        rope_theta=_rope_theta(config),
        max_length=config["max_position_embeddings"],
    )


def _rope_theta(config: dict[str, Any]) -> float:
    # transformers 5 saves both the base and the scaling under `rope_parameters`.
    rope = (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})
    _refuse_others({"rope_scaling": rope.get("type") or rope.get("rope_type", "default")}, {"rope_scaling": "default"})
    return float((config | rope)["rope_theta"])


def _refuse_others(config: dict[str, Any], fixed: dict[str, Any]) -> None:
    for key, implemented in fixed.items():
        if key in config and (config[key] or None) != implemented:
            raise UserError(
                f"The model's config.json sets {key} to {config[key]!r}, which is not implemented. "
                "Use a dense, unquantised checkpoint of LLaDA's or Dream's published architecture."
            )
