"""LLaDA2: a mixture of experts with block-causal attention.

2.1 also replaces tokens that it has written, and has the same config as 2.0. 2.2 also inserts and deletes tokens, and
chooses its experts for a run of tokens at a time.
"""

from dataclasses import replace
from typing import Any

from dllm_runner.errors import UserError
from dllm_runner.families.configs import LLAMA_KEYS, LLAMA_NAMES, read_as, refuse_others
from dllm_runner.families.family import Architecture, Family, Routing

_NAMES = replace(
    LLAMA_NAMES,
    embedding="model.word_embeddings",
    attention_out="attention.dense",
    query_norm="attention.query_layernorm",
    key_norm="attention.key_layernorm",
)
_FIXED = {
    **dict.fromkeys(("use_bias", "use_qkv_bias", "norm_head", "using_split_qkv_in_self_attention")),
    "hidden_act": "silu",
    "use_qk_norm": True,
}
_EDIT_IDS = {"delete_token_id": 156_930, "split_token_id": 156_931}  # With the defaults of the authors' code.
_KEYS_OF_2_2 = {*_EDIT_IDS, "expert_capacity"}
_KEYS = {
    *("num_experts", "num_experts_per_tok", "moe_intermediate_size", "first_k_dense_replace", "num_shared_experts"),
    *("n_group", "topk_group", "routed_scaling_factor", "partial_rotary_factor", "block_size"),
    # The authors' code computes the same whatever these say.
    *("sliding_window", "max_window_layers", "rotary_dim", "norm_topk_prob", "score_function", "use_rmsnorm"),
    "moe_router_enable_expert_bias",
}


def _is_2_2(config: dict[str, Any]) -> bool:
    return any(config.get(key) is not None for key in _KEYS_OF_2_2)


def _run_length(config: dict[str, Any]) -> int:
    return config.get("block_size") or 32


def _read_architecture(config: dict[str, Any]) -> Architecture:
    dense = config | {"num_experts": None}
    refuse_others(dense, _FIXED)
    routing = Routing(
        experts=config["num_experts"],
        chosen=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        dense_layers=config["first_k_dense_replace"],
        shared_width=config["moe_intermediate_size"] * (config["num_shared_experts"] or 0),
        is_biased=True,
        weight_sum=config["routed_scaling_factor"],
    )
    if not _is_2_2(config):
        routing = replace(routing, groups=config["n_group"], chosen_groups=config["topk_group"])
    elif routing.chosen <= ((capacity := config["expert_capacity"]) or 0) <= routing.experts:
        routing = replace(routing, run_length=_run_length(config), capacity=capacity)
    else:
        raise UserError(
            f"The model's config.json sets expert_capacity to {capacity}, which must be from {routing.chosen} to "
            f"{routing.experts}. Copy the file from the base model."
        )
    shape = read_as("qwen3", dense)
    rotary_width = int(shape.head_width * config["partial_rotary_factor"])
    return replace(shape, names=_NAMES, joins_qkv=True, routing=routing, rotary_width=rotary_width)


def _variant_of_2_2(config: dict[str, Any], _training: dict[str, Any]) -> dict[str, Any]:
    edit_ids = {key: default if config.get(key) is None else config[key] for key, default in _EDIT_IDS.items()}
    for key, token in edit_ids.items():
        if token >= config.get("vocab_size", token + 1):
            raise UserError(f"The model's {key} is {token}, which is outside its vocabulary. Set it in config.json.")
    run_length = _run_length(config)
    return {"edit_ids": tuple(edit_ids.values()), "block_multiple": run_length, "block_length": 32 + -32 % run_length}


LLADA_2_0 = Family(
    name="llada2.0",
    config_types=("llada2_moe", "llada2_moe_veomni"),  # The second is dFactory's, which stacks the experts.
    claims=lambda config: not _is_2_2(config),
    read_architecture=_read_architecture,
    end_of_turn=("<|role_end|>",),
    mask="<|mask|>",
    is_chat=True,
    block_causal="sequence",
    pads_last_block=True,
    schedule="at_least_even",
    confidence_after_filters=True,
    defaults={"threshold": 0.95},
    unused=("cache",),
)
LLADA_2_1 = replace(
    LLADA_2_0,
    name="llada2.1",
    schedule="editing",
    defaults={"threshold": 0.95, "editing_threshold": 0.9, "max_post_steps": 16},
    unused=("cache", "steps", "factor"),
)
LLADA_2_2 = replace(
    LLADA_2_0,
    name="llada2.2",
    claims=_is_2_2,
    config_keys=LLAMA_KEYS | {*_FIXED, *_KEYS, *_KEYS_OF_2_2},
    variant=_variant_of_2_2,
    schedule="shifting",
    block_steps=32,
    confidence_after_filters=False,
    defaults={"threshold": 0.5, "editing_threshold": 0.0, "max_post_steps": 16},
    unused=("cache", "factor"),
)
