"""DiffusionGemma, whose noise is random tokens and not masks."""

from typing import Any

from dllm_runner.families.family import Family

_DEFAULTS = {"entropy_bound": 0.1, "t_min": 0.4, "t_max": 0.8, "stability_threshold": 1, "confidence_threshold": 0.005}


def _variant(config: dict[str, Any], _training: dict[str, Any]) -> dict[str, Any]:
    saved = config["generation_config"] | (config["generation_config"].get("sampler_config") or {})
    return {
        "block_length": config["canvas_length"],
        "block_steps": saved.get("max_denoising_steps", 48),
        "defaults": {name: saved.get(name, value) for name, value in _DEFAULTS.items()},
    }


DIFFUSION_GEMMA = Family(
    name="diffusion_gemma",
    config_types=("diffusion_gemma",),
    transformers_class="DiffusionGemmaForBlockDiffusion",
    transformers_release="5.27",
    variant=_variant,
    opening="bos",
    end_of_turn=("<turn|>", "<|tool_response>"),
    thought=("<|channel>", "<channel|>"),
    is_chat=True,
    enable_thinking=False,
    block_causal="reply",
    schedule="uniform",
    defaults=_DEFAULTS,
    unused=(
        *("temperature", "top_p", "top_k", "cfg_scale", "remasking", "threshold", "factor", "cache"),
        *("logits_eos_inf", "confidence_eos_eot_inf"),
    ),
)
