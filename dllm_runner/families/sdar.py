"""SDAR, and TraDo, which is trained from it: Qwen3 with block-causal attention. The largest has Qwen3's experts."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from dllm_runner.families.configs import LLAMA_KEYS, read_as, refuse_others
from dllm_runner.families.family import Architecture, Family, Routing

_BLOCK = 4
# The block length follows the model's own name, or ends the name. In "run-b16-lr2e-4", b16 is likely a batch size.
_BLOCK_IN_NAME = re.compile(r"(?:(?:sdar|trado|chat).*?[-_.]|-(?=b\d+$))b(\d{1,3})(?![a-z\d])")
_MOE_KEYS = {
    *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob"),
    *("mlp_only_layers", "decoder_sparse_step", "layer_types", "block_size"),
    *("sliding_window", "max_window_layers"),  # These apply only with `use_sliding_window`, which is refused.
}


def _variant(config: dict[str, Any], _training: dict[str, Any]) -> dict[str, Any]:
    """Checkpoints that were trained on longer blocks are named like SDAR-8B-Chat-b32."""
    named = next(filter(None, map(_BLOCK_IN_NAME.search, config["names"])), None)
    return {"block_length": int(named[1]) if named else config.get("block_size", _BLOCK)}


def _read_moe_architecture(config: dict[str, Any]) -> Architecture:
    routing = Routing(
        experts=config.get("num_local_experts") or config["num_experts"],  # transformers 5 saves the first name.
        chosen=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        weight_sum=1.0 if config.get("norm_topk_prob") else None,
    )
    dense = config | {"num_experts": 0, "num_local_experts": 0, "intermediate_size": routing.chosen * routing.width}
    fixed = {"mlp_only_layers": None, "decoder_sparse_step": 1, "hidden_act": "silu"}
    refuse_others(dense, fixed | {"layer_types": ["full_attention"] * config["num_hidden_layers"]})
    return replace(read_as("qwen3", dense), routing=routing)


SDAR = Family(
    name="sdar",
    config_types=("sdar",),
    converted_from=("qwen3",),
    read_architecture=partial(read_as, "qwen3"),
    variant=_variant,
    end_of_turn=("<|im_end|>",),
    padding="<|endoftext|>",
    mask="<|MASK|>",
    adds_mask=True,
    is_chat=True,
    block_causal="sequence",
    block_length=_BLOCK,
    pads_last_block=True,
    schedule="at_least_even",
    unused=("cache",),
    confidence_after_filters=True,
)
SDAR_MOE = replace(
    SDAR,
    name="sdar_moe",
    config_types=("sdar_moe",),
    converted_from=(),
    config_keys=LLAMA_KEYS | _MOE_KEYS,
    read_architecture=_read_moe_architecture,
)
