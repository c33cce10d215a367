"""Networks whose layers are those of transformers' Llama, Qwen2 or Qwen3."""

from typing import Any

from dllm_runner.families.family import Architecture, Names, refuse_others

LLAMA_NAMES = Names(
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
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
_OPTIONAL = ("attention_bias", "mlp_bias", "hidden_act")
_STATIC_ROPES = ("default", "linear", "llama3", "yarn")  # The others change with the longest sequence of a pass.


def read_as(model_type: str, config: dict[str, Any]) -> Architecture:
    refuse_others(config, {"use_sliding_window": None})
    # transformers 5 saves both the base and the scaling under `rope_parameters`, and reads either form.
    rope = (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})
    theta, kind = float((config | rope)["rope_theta"]), rope.get("type") or rope.get("rope_type", "default")
    refuse_others({} if kind in _STATIC_ROPES else {"rope_scaling": kind}, {"rope_scaling": None})
    scaling = {key: value for key, value in rope.items() if key not in ("type", "rope_theta")} | {"rope_type": kind}
    width, heads = config["hidden_size"], config["num_attention_heads"]
    layers: dict[str, Any] = {key: config[key] for key in (*_SIZES, "rms_norm_eps", *(config.keys() & _OPTIONAL))} | {
        "model_type": model_type,
        "head_dim": config.get("head_dim") or width // heads,
        "num_key_value_heads": config.get("num_key_value_heads") or heads,
        "rope_theta": theta,
        "rope_scaling": None if kind == "default" else scaling,
    }
    return Architecture(
        names=LLAMA_NAMES,
        width=width,
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=layers["num_key_value_heads"],
        mlp_width=config["intermediate_size"],
        vocabulary=config["vocab_size"],
        qkv_bias=model_type == "qwen2",
        tied_head=bool(config.get("tie_word_embeddings")),
        norm_eps=config["rms_norm_eps"],
        rope_theta=theta,
        max_length=config["max_position_embeddings"],
        transformers_config=layers,
    )
