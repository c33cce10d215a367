"""dllm's conversions of Qwen2, Qwen3 and Llama. Each is trained as MDLM or BD3LM, and its config does not say which."""

from dataclasses import replace
from typing import Any

from dllm_runner.families.configs import read_as
from dllm_runner.families.family import Architecture, Family

_BASES = ("qwen2", "qwen3", "llama")


def _read_architecture(config: dict[str, Any]) -> Architecture:
    return read_as(config["model_type"].removeprefix("a2d-"), config)


def _variant(config: dict[str, Any], training: dict[str, Any]) -> dict[str, Any]:
    return {
        "opening": "bos" if config["model_type"].endswith("llama") else None,
        "shift": int(bool(training.get("right_shift_logits"))),
        "block_length": training.get("block_size", 32),
    }


MDLM = Family(
    name="mdlm",
    config_types=tuple(f"a2d-{base}" for base in _BASES),
    converted_from=_BASES,
    read_architecture=_read_architecture,
    variant=_variant,
    end_of_turn=("<|im_end|>", "<|eot_id|>"),
    mask="<|mask|>",
    adds_mask=True,
    enable_thinking=False,
    schedule="rounded",
    one_block=True,
)
BD3LM = replace(MDLM, name="bd3lm", block_causal="reply", one_block=False, unused=("cache",))


def trained_as(training: dict[str, Any]) -> Family | None:
    """Which of dllm's two trainers saved these training arguments, if either did."""
    if "right_shift_logits" not in training:
        return None
    return BD3LM if "block_size" in training else MDLM
