"""Dream, and the models trained from it or like it, such as DiffuCoder."""

from typing import Any

from dllm_runner.families.family import Architecture, Family, Names, read_rope_theta, refuse_others

_NAMES = Names(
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
_FIXED = {"hidden_act": "silu", **dict.fromkeys(("use_sliding_window", "use_mrope"))}


def _read_architecture(config: dict[str, Any]) -> Architecture:
    refuse_others(config, _FIXED)
    return Architecture(
        names=_NAMES,
        width=config["hidden_size"],
        layers=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        kv_heads=config.get("num_key_value_heads") or config["num_attention_heads"],
        mlp_width=config["intermediate_size"],
        vocabulary=config["vocab_size"],
        qkv_bias=True,
        tied_head=bool(config.get("tie_word_embeddings")),
        norm_eps=config["rms_norm_eps"],
        rope_theta=read_rope_theta(config),
        max_length=config["max_position_embeddings"],
    )


DREAM = Family(
    name="dream",
    read_architecture=_read_architecture,
    opening="bos",
    likelihood_closing="eos",
    end_of_turn=("<|im_end|>",),
    padding="<|dlm_pad|>",  # DiffuCoder's.
    shift=1,
    timed_steps=True,
    confidence_after_filters=True,
    one_block=True,
    top_p=0.95,
    remasking="entropy",
    trained_length=2048,
    chat_temperature=0.1,
    generative_forms={"mmlu": "mmlu_letter"},
)
