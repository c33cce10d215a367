"""LLaDA-MoE: LLaDA's sampler and likelihood, on Qwen3's attention with experts."""

from dataclasses import replace
from typing import Any

from dllm_runner.families.configs import read_as, refuse_others
from dllm_runner.families.family import Architecture, Family, Routing

_FIXED = {
    **dict.fromkeys(("clip_qkv", "moe_router_enable_expert_bias", "shared_expert_intermediate_size")),
    "moe_router_score_function": "softmax",
    "partial_rotary_factor": 1,
    "qk_layernorm": True,
}


def _read_architecture(config: dict[str, Any]) -> Architecture:
    routing = Routing(
        experts=config["num_experts"], chosen=config["num_experts_per_tok"], width=config["expert_intermediate_size"]
    )
    dense = config | {"num_experts": None, "intermediate_size": routing.chosen * routing.width}
    refuse_others(dense, _FIXED | {"moe_layer_freq": [1] * config["num_hidden_layers"]})
    return replace(read_as("qwen3", dense), routing=routing)


LLADA_MOE = Family(
    name="llada_moe",
    config_types=("llada", "lladamoe"),
    claims=lambda config: bool(config.get("num_experts")),
    read_architecture=_read_architecture,
    end_of_turn=("<|role_end|>",),
    mask="<|mask|>",
)
