"""LLaDA2.0 and 2.1: experts, with block-causal attention. 2.1 also edits tokens, and their configs are identical."""

from dataclasses import replace
from typing import Any

from dllm_runner.errors import UserError
from dllm_runner.families.family import Architecture, Family, Routing, refuse_others
from dllm_runner.families.llama_like import LLAMA_NAMES, read_as

_FIXED = {
    **dict.fromkeys(("use_bias", "use_qkv_bias", "norm_head", "using_split_qkv_in_self_attention")),
    "hidden_act": "silu",
    "use_qk_norm": True,
}
_OF_LLADA_2_2 = ("delete_token_id", "split_token_id", "expert_capacity")


def _claims(config: dict[str, Any]) -> bool:
    if "llada2.2" in config["name"].lower() or config.keys() & _OF_LLADA_2_2:
        raise UserError("LLaDA2.2 inserts and deletes tokens, which is not implemented. Use LLaDA2.0 or LLaDA2.1.")
    return True


def _read_architecture(config: dict[str, Any]) -> Architecture:
    dense = config | {"num_experts": None}
    refuse_others(dense, _FIXED)
    routing = Routing(
        experts=config["num_experts"],
        chosen=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        dense_layers=config["first_k_dense_replace"],
        shared_width=config["moe_intermediate_size"] * (config["num_shared_experts"] or 0),
        groups=config["n_group"],
        chosen_groups=config["topk_group"],
        scale=config["routed_scaling_factor"],
    )
    shape = read_as("qwen3", dense)
    return replace(
        shape,
        names=replace(LLAMA_NAMES, embedding="model.word_embeddings"),
        routing=routing,
        rotary_width=int(shape.head_width * config["partial_rotary_factor"]),
    )


LLADA_2_0 = Family(
    name="llada2.0",
    config_types=("llada2_moe",),
    claims=_claims,
    read_architecture=_read_architecture,
    end_of_turn=("<|role_end|>",),
    mask="<|mask|>",
    is_chat=True,
    block_causal="sequence",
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
