"""The record that describes a family: its habits, and the shape of its network."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from dllm_runner.errors import UserError

Special = Literal["bos", "eos", "cls", "sep", "pad"]
# How many masks a step fills. diffusion/schedule.py has the rules.
Schedule = Literal["even", "timed", "rounded", "at_least_even", "sub_blocks", "editing", "uniform"]
Grid = Literal["sequence", "reply"]  # What the first block starts with.
_NEVER = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "quantization_config"))


@dataclass(frozen=True, kw_only=True)
class Names:
    """Module paths in a checkpoint. Those after `blocks` are relative to one block."""

    embedding: str
    final_norm: str
    head: str
    blocks: str
    attention_norm: str
    query: str
    key: str
    value: str
    attention_out: str
    mlp_norm: str
    gate: str
    up: str
    down: str


@dataclass(frozen=True, kw_only=True)
class Routing:
    """A mixture of experts in place of a layer's MLP."""

    experts: int
    chosen: int
    width: int
    dense_layers: int = 0  # The first ones, which have no experts.
    shared_width: int = 0  # Of an expert that every token goes through.
    # With groups, scores are sigmoids, a bias steers the choice, and the weights sum to `scale`. Else, a softmax.
    groups: int = 0
    chosen_groups: int = 0
    scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A Llama-like transformer."""

    names: Names
    width: int
    layers: int
    heads: int
    kv_heads: int
    mlp_width: int
    vocabulary: int
    qkv_bias: bool
    tied_head: bool
    norm_eps: float
    rope_theta: float
    max_length: int
    # The config of the class in transformers that has its layers. Without one, `models/transformer.py` has them.
    transformers_config: dict[str, Any] | None = field(default=None, hash=False)
    routing: Routing | None = None
    rotary_width: int | None = (
        None  # LLaDA2's attention turns only so many channels, and has one matrix for q, k and v.
    )

    @property
    def head_width(self) -> int:
        return (self.transformers_config or {}).get("head_dim", self.width // self.heads)


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    config_types: tuple[str, ...] = ()  # The `model_type` of its config.json, in lower case.
    claims: Callable[[dict[str, Any]], bool] = lambda _config: True  # Where two families share one of those.
    converted_from: tuple[str, ...] = ()  # That of the autoregressive models that an adaptor can turn into one.
    # The fields of this record that differ for one checkpoint, given its config.json and its trainer's arguments.
    variant: Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]] = lambda _config, _training: {}
    # From its config.json. Without one, transformers builds the network, as a masked language model.
    read_architecture: Callable[[dict[str, Any]], Architecture] | None = None
    transformers_class: str | None = None  # Or as this class, which came with that release.
    transformers_release: str = "0"
    runs_own_class: bool = False  # Or the checkpoint brings its class.
    # Special tokens around a prompt and its answer. A chat template brings its own instead.
    opening: Special | None = None
    closing: Special | None = None
    likelihood_closing: Special | None = None  # Follows a scored answer, with or without a template.
    eos: tuple[Special, ...] = ("eos",)
    end_of_turn: tuple[str, ...]  # As text: a base model may lack the token, and its chat adaptor spells it out.
    padding: str | None = None  # A token that some checkpoints have, and fill a reply's tail with as others do EOS.
    thought: tuple[str, ...] = ()  # The special tokens that open and close a thought, which is no part of the reply.
    mask: str | None = None  # As text, for checkpoints that do not name theirs.
    adds_mask: bool = False  # Its trainer appends that token to a tokenizer that lacks it.
    is_chat: bool = False  # All its published checkpoints are chat models.
    chat_temperature: float | None = None  # The default of its chat models, where they do badly at 0.
    enable_thinking: bool | None = None  # With None, the chat template decides.
    chat_template: str | None = None  # For checkpoints that have none.
    chat_openings: tuple[str, ...] = ()  # How that template's text begins.
    shift: int = 0  # Output i predicts position i + shift.
    block_causal: Grid | None = None  # A token sees its own block and the earlier ones. With None, it sees everything.
    block_length: int = 32
    block_steps: int | None = None  # By default, one for each token.
    schedule: Schedule = "even"
    confidence_after_filters: bool = False  # Confidence is read after temperature, top-p and top-k.
    one_block: bool = False  # By default, exact decoding fills the whole canvas as one block.
    can_cache: bool = True
    # By option. One with the trait FAMILY applies only where it is here.
    defaults: dict[str, Any] = field(default_factory=dict, hash=False)
    unused: tuple[str, ...] = ()  # The decoding options that mean nothing to it.
    # What its authors did, for warnings.
    trained_length: int | None = None  # Where the config promises more.
    # By benchmark, the generative task behind its chat models' published figure.
    generative_forms: dict[str, str] = field(default_factory=dict, hash=False)

    @property
    def timed_steps(self) -> bool:
        return self.schedule == "timed"


def read_rope_theta(config: dict[str, Any]) -> float:
    # transformers 5 saves both the base and the scaling under `rope_parameters`.
    rope = (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})
    refuse_others({"rope_scaling": rope.get("type") or rope.get("rope_type", "default")}, {"rope_scaling": "default"})
    return float((config | rope)["rope_theta"])


def refuse_others(config: dict[str, Any], fixed: dict[str, Any]) -> None:
    """`fixed` has the one implemented value of each key that changes the arithmetic. None is any false value."""
    for key, implemented in (fixed | _NEVER).items():
        if key in config and (config[key] or None) != implemented:
            raise UserError(
                f"The model's config.json sets {key} to {config[key]!r}, which is not implemented. "
                "Use an unquantised checkpoint of the family's published architecture."
            )
