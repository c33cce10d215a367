"""LLaDA-8B, LLaDA-1.5 and iLLaDA, and LLaDA-MoE, which has their sampler on Qwen3's attention with experts."""

from dataclasses import replace
from typing import Any

from dllm_runner.families.configs import read_as, read_unscaled_rope_theta, refuse_others
from dllm_runner.families.family import Architecture, Family, Names, Routing

_NAMES = Names(
    embedding="model.transformer.wte",
    final_norm="model.transformer.ln_f",
    head="model.transformer.ff_out",
    layers="model.transformer.blocks",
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
_FIXED = {
    "block_type": "llama",
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "layer_norm_with_affine": True,
    "rope": True,
    "block_group_size": 1,
    **dict.fromkeys(("alibi", "attention_layer_norm", "bias_for_layer_norm", "clip_qkv", "include_bias")),
    **dict.fromkeys(("input_emb_norm", "multi_query_attention", "scale_logits")),
}
_FIXED_IN_MOE = {
    **dict.fromkeys(("clip_qkv", "moe_router_enable_expert_bias", "shared_expert_intermediate_size")),
    "moe_router_score_function": "softmax",
    "partial_rotary_factor": 1,
    "qk_layernorm": True,
}


def _read_architecture(config: dict[str, Any]) -> Architecture:
    if "hidden_size" in config and "d_model" not in config:  # iLLaDA has the layers of Llama.
        return read_as("llama", config)
    refuse_others(config, _FIXED)
    return Architecture(
        names=_NAMES,
        width=config["d_model"],
        layers=config["n_layers"],
        heads=config["n_heads"],
        kv_heads=config.get("n_kv_heads") or config["n_heads"],
        head_width=config["d_model"] // config["n_heads"],
        mlp_width=config.get("mlp_hidden_size") or config["mlp_ratio"] * config["d_model"],
        vocabulary=config.get("embedding_size") or config["vocab_size"],
        qkv_bias=bool(config.get("include_qkv_bias")),
        tied_head=config["weight_tying"],
        norm_eps=config["rms_norm_eps"],
        rope_theta=read_unscaled_rope_theta(config),
        max_length=config["max_sequence_length"],
    )


def _read_moe_architecture(config: dict[str, Any]) -> Architecture:
    routing = Routing(
        experts=config["num_experts"], chosen=config["num_experts_per_tok"], width=config["expert_intermediate_size"]
    )
    dense = config | {"num_experts": None, "intermediate_size": routing.chosen * routing.width}
    refuse_others(dense, _FIXED_IN_MOE | {"moe_layer_freq": [1] * config["num_hidden_layers"]})
    return replace(read_as("qwen3", dense), routing=routing)


LLADA = Family(
    name="llada",
    config_types=("llada", "illada"),
    claims=lambda config: not config.get("num_experts"),
    mask="<[MASK]>",
    read_architecture=_read_architecture,
    end_of_turn=("<|eot_id|>",),
    generative_forms={
        "mmlu": "mmlu_letter",
        "hellaswag": "hellaswag_letter",
        "arc_challenge": "arc_challenge_letter",
        "gpqa": "gpqa_diamond_generative_n_shot",
    },
)
LLADA_MOE = Family(
    name="llada_moe",
    config_types=("llada", "lladamoe"),
    claims=lambda config: bool(config.get("num_experts")),
    read_architecture=_read_moe_architecture,
    end_of_turn=("<|role_end|>",),
    mask="<|mask|>",
)
