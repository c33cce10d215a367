"""Dream, and the models trained from it or like it, such as DiffuCoder."""

from typing import Any

from dllm_runner.families.configs import LLAMA_NAMES, read_unscaled_rope_theta, refuse_others
from dllm_runner.families.family import Architecture, Family

_FIXED = {"hidden_act": "silu", **dict.fromkeys(("use_sliding_window", "use_mrope"))}


def _read_architecture(config: dict[str, Any]) -> Architecture:
    refuse_others(config, _FIXED)
    return Architecture(
        names=LLAMA_NAMES,
        width=config["hidden_size"],
        layers=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        kv_heads=config.get("num_key_value_heads") or config["num_attention_heads"],
        head_width=config["hidden_size"] // config["num_attention_heads"],
        mlp_width=config["intermediate_size"],
        vocabulary=config["vocab_size"],
        qkv_bias=True,
        tied_head=bool(config.get("tie_word_embeddings")),
        norm_eps=config["rms_norm_eps"],
        rope_theta=read_unscaled_rope_theta(config),
        max_length=config["max_position_embeddings"],
    )


DREAM = Family(
    name="dream",
    config_types=("dream",),
    read_architecture=_read_architecture,
    opening="bos",
    likelihood_closing="eos",
    end_of_turn=("<|im_end|>",),
    padding="<|dlm_pad|>",  # DiffuCoder's.
    shift=1,
    schedule="timed",
    confidence_after_filters=True,
    one_block=True,
    defaults={"top_p": 0.95, "remasking": "entropy"},
    trained_length=2048,
    chat_temperature=0.1,
    generative_forms={"mmlu": "mmlu_letter"},
)
