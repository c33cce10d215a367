"""Nemotron-Labs-Diffusion: one set of weights that decodes by diffusion, autoregressively, or by self-speculation."""

from dataclasses import replace
from typing import Any

from dllm_runner.families.configs import LLAMA_KEYS, LLAMA_NAMES, read_as, refuse_others, rope_settings
from dllm_runner.families.family import Architecture, Family, QueryScaling

_NAMES = replace(
    LLAMA_NAMES,
    embedding="encoder.embed_tokens",
    final_norm="encoder.norm",
    head="diffusion_head",
    layers="encoder.layers",
)
# Despite this value of `dlm_paradigm`, the authors' samplers attend both ways only within the block being filled.
_FIXED = {"dlm_paradigm": "bidirectional", "sliding_window": None}
_UNUSED = ("cache", "cfg_scale")
_UNUSED_IN_ORDER = (*_UNUSED, "steps", "threshold", "factor", "remasking", "confidence_eos_eot_inf")


def _read_architecture(config: dict[str, Any]) -> Architecture:
    refuse_others(config, _FIXED)
    rope = rope_settings(config)
    beta = rope.get("llama_4_scaling_beta")
    query_scaling = QueryScaling(beta, rope["original_max_position_embeddings"]) if beta else None
    return replace(read_as("llama", config), names=_NAMES, query_scaling=query_scaling)


NEMOTRON = Family(
    name="nemotron",
    config_types=("nemotron_labs_diffusion",),
    config_keys=LLAMA_KEYS | {*_FIXED, "block_size", "llama_4_scaling_beta", "dp_varying_mask_ratio"},
    variant=lambda config, _training: {"block_length": config.get("block_size") or 32},
    read_architecture=_read_architecture,
    draft_adaptor="linear_spec_lora",
    follows_tokenizer=True,
    end_of_turn=("<|im_end|>",),
    mask="<SPECIAL_100>",
    is_chat=True,
    enable_thinking=False,
    block_causal="reply",
    causal_context=True,
    pads_last_block=True,
    defaults={"mode": "diffusion"},
    unused=_UNUSED,
    modes={
        "autoregressive": {"exact_likelihood": True, "block_length": 1, "unused": (*_UNUSED_IN_ORDER, "block_length")},
        "self_speculation": {"exact_likelihood": True, "unused": _UNUSED_IN_ORDER},
    },
)
