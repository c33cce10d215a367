"""Reading a config.json: the keys that Llama, Qwen2 and Qwen3 have, and refusing what is not implemented."""

import re
from collections.abc import Iterator
from typing import Any

from dllm_runner.errors import UserError
from dllm_runner.families.family import Architecture, Names, RopeScaling
from dllm_runner.wording import flag

LLAMA_NAMES = Names(
    embedding="model.embed_tokens",
    final_norm="model.norm",
    head="lm_head",
    layers="model.layers",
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
# The keys that `read_as` reads or checks, with those inside the rope settings.
LLAMA_KEYS = frozenset(
    """model_type hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
    vocab_size tie_word_embeddings rms_norm_eps max_position_embeddings attention_bias mlp_bias hidden_act
    use_sliding_window rope_theta rope_scaling rope_parameters rope_type type factor original_max_position_embeddings
    attention_factor beta_fast beta_slow mscale mscale_all_dim truncate low_freq_factor high_freq_factor""".split()  # noqa: SIM905
)
_STATIC_ROPES = ("linear", "llama3", "yarn")  # The other kinds change with the longest sequence of a pass.
_OFF_UNLESS_READ = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "quantization_config"))
# Keys that transformers and trainers save beside the network's own: bookkeeping, training and generation settings.
_BOOKKEEPING = re.compile(
    r"^_|^(architectures|auto_map|use_cache|pretraining_tp|temperature|top_[kp]|typical_p|num_beam\w+)$|^output_"
    r"|_token_id$|(max|min)_length$|penalty|return_|dropout|pdrop|loss|initializer|implementation|dtype|label|version"
    r"|^unsloth|checkpointing"
)
_NETWORK_WORDS = re.compile(
    r"(?<![a-z])(att(n|ention)|r?ope|nope|rotary|alibi|position|window|slid|causal|qk|kv|head|layer|hidden|embed|mlp|ffn"
    r"|expert|moe|rout|gat(e|ing)|act|swiglu|resid|bias|logit|shift|block|vision|multiplier|clip|sink|mup|dlm)"
    r"|norm|scal|cap"
)


def read_as(model_type: str, config: dict[str, Any]) -> Architecture:
    """The network that transformers would build, if the config's `model_type` were llama, qwen2 or qwen3."""
    refuse_others(config, {"use_sliding_window": None})
    width, heads = config["hidden_size"], config["num_attention_heads"]
    attention_bias = bool(config.get("attention_bias")) and model_type != "qwen2"
    return Architecture(
        names=LLAMA_NAMES,
        width=width,
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_width=config.get("head_dim") or width // heads,
        mlp_width=config["intermediate_size"],
        vocabulary=config["vocab_size"],
        tied_head=bool(config.get("tie_word_embeddings")),
        norm_eps=config["rms_norm_eps"],
        rope_theta=float((config | rope_settings(config))["rope_theta"]),
        rope_scaling=_read_rope_scaling(config, _STATIC_ROPES),
        max_length=config["max_position_embeddings"],
        qkv_bias=attention_bias or model_type == "qwen2",
        attention_out_bias=attention_bias,
        mlp_bias=bool(config.get("mlp_bias")) and model_type == "llama",
        has_qk_norms=model_type == "qwen3",
        activation=config.get("hidden_act", "silu"),
        needs_attention_mask=True,
    )


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 saves the scaling as `rope_scaling`. Version 5 saves it, and the base, as `rope_parameters`."""
    return (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})


def read_unscaled_rope_theta(config: dict[str, Any]) -> float:
    _read_rope_scaling(config, implemented=())
    return float((config | rope_settings(config))["rope_theta"])


def _read_rope_scaling(config: dict[str, Any], implemented: tuple[str, ...]) -> RopeScaling | None:
    rope = rope_settings(config)
    if (kind := rope.get("type") or rope.get("rope_type", "default")) == "default":
        return None
    if kind not in implemented:
        raise _not_implemented("rope_scaling", kind)
    named_elsewhere = ("type", "rope_type", "rope_theta", "llama_4_scaling_beta")
    return RopeScaling(kind, tuple((key, value) for key, value in rope.items() if key not in named_elsewhere))


def refuse_others(config: dict[str, Any], fixed: dict[str, Any]) -> None:
    """`fixed` has the one implemented value of each key that changes the network. None stands for any false value."""
    for key, implemented in (fixed | _OFF_UNLESS_READ).items():
        if key in config and (config[key] or None) != implemented:
            raise _not_implemented(key, config[key])


def check_unknown_keys(config: dict[str, Any], known: frozenset[str]) -> Iterator[str]:
    """Refuses a key that is set, unknown, and named like a part of a network. Yields a warning for any other."""
    rope = rope_settings(config)
    for key, value in (config | rope).items():
        if not value or key in known or _BOOKKEEPING.search(key):
            continue
        if key in rope or _NETWORK_WORDS.search(key.lower()):
            raise UserError(
                f"The model's config.json sets {key} to {value!r}. That key is unknown here, and seems to change the "
                "network. If you know that it does not, delete it from the file. Otherwise run the checkpoint's own "
                f"code, with {flag('model_type', 'custom')} and {flag('trust_remote_code', True)}."
            )
        yield f"The model's config.json sets {key}, which is unknown here. If it changes the network, scores are wrong."


def _not_implemented(key: str, value: Any) -> UserError:
    return UserError(
        f"The model's config.json sets {key} to {value!r}, which is not implemented. "
        "Use an unquantised checkpoint of the family's published architecture."
    )
