"""The records that describe a family: how it is prompted and decoded, and the shape of its network."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from dllm_runner.errors import UserError
from dllm_runner.wording import flag, option

Special = Literal["bos", "eos", "cls", "sep", "pad"]
# The rule for how many masks a step fills. samplers/plain.py has each.
Schedule = Literal["even", "timed", "rounded", "at_least_even", "sub_blocks", "editing", "shifting", "uniform"]
Grid = Literal["sequence", "reply"]  # Whether the first block starts at the first token of the prompt, or of the reply.


@dataclass(frozen=True, kw_only=True)
class Names:
    """Module paths in a checkpoint. The paths listed after `layers` are relative to one transformer layer."""

    embedding: str
    final_norm: str
    head: str
    layers: str
    attention_norm: str
    query: str
    key: str
    value: str
    attention_out: str
    mlp_norm: str
    gate: str
    up: str
    down: str
    query_norm: str = "self_attn.q_norm"
    key_norm: str = "self_attn.k_norm"
    query_key_value: str = "attention.query_key_value"
    mixture: str = "mlp"


@dataclass(frozen=True, kw_only=True)
class Routing:
    """A mixture of experts in place of a layer's MLP."""

    experts: int
    chosen: int  # For each token.
    width: int
    dense_layers: int = 0  # This many layers at the start have a plain MLP instead.
    shared_width: int = 0  # The width of an extra expert that every token goes through.
    is_biased: bool = False  # Scores are sigmoids, and a bias steers the choice. Otherwise scores are a softmax.
    weight_sum: float | None = None  # The chosen experts' scores are rescaled to this sum.
    # A token chooses only within its best `chosen_groups` of `groups` groups of experts.
    groups: int = 0
    chosen_groups: int = 0
    # Each run of `run_length` positions admits its best `capacity` experts, and its tokens choose among those.
    run_length: int = 0
    capacity: int = 0


class RopeScaling(NamedTuple):
    kind: str  # transformers' `rope_type`.
    parameters: tuple[tuple[str, float], ...]  # Such as `factor`, under transformers' names.


class QueryScaling(NamedTuple):
    """Llama 4's: the query at position p is multiplied by 1 + beta * ln(1 + floor(p / period))."""

    beta: float
    period: int


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A Llama-like transformer."""

    names: Names
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    vocabulary: int
    tied_head: bool
    norm_eps: float
    rope_theta: float
    max_length: int
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    joins_qkv: bool = False  # One matrix computes the queries, keys and values.
    has_qk_norms: bool = False  # Each query head and key head is normalised before it is rotated.
    activation: str = "silu"
    rotary_width: int | None = None  # Only this many channels of each head are rotated. None is all of them.
    rope_scaling: RopeScaling | None = None
    query_scaling: QueryScaling | None = None
    routing: Routing | None = None
    needs_attention_mask: bool = False  # The authors' class may attend causally unless it is given a mask.


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str

    # Recognising a checkpoint.
    config_types: tuple[str, ...] = ()  # The values of `model_type` in its config.json, in lower case.
    claims: Callable[[dict[str, Any]], bool] = lambda _config: True  # Tells families apart that share a `model_type`.
    converted_from: tuple[str, ...] = ()  # The `model_type` of autoregressive models that training can convert.
    # Returns the fields of this record that differ for one checkpoint, given its config and its trainer's arguments.
    variant: Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]] = lambda _config, _training: {}
    # Every key that its config.json is known to have. Set it where the published config has not been seen.
    config_keys: frozenset[str] | None = None

    # Building the network. With none of these three, transformers builds it as a masked language model.
    read_architecture: Callable[[dict[str, Any]], Architecture] | None = None  # Our network, from config.json.
    transformers_class: str | None = None  # A class of transformers, which needs `transformers_release`.
    runs_own_class: bool = False  # The class in the checkpoint's folder.
    transformers_release: str = "0"
    draft_adaptor: str | None = None  # The name of the folder with a LoRA adaptor that acts only in draft passes.

    # Special tokens. Under a chat template, `opening` and `closing` do not apply.
    opening: Special | None = None  # Before the prompt.
    follows_tokenizer: bool = False  # `opening` is BOS if the checkpoint's tokenizer would add that.
    closing: Special | None = None  # After the answer.
    likelihood_closing: Special | None = None  # After a scored answer, with or without a template.
    eos: tuple[Special, ...] = ("eos",)
    end_of_turn: tuple[str, ...]  # As text, since a base model may lack the token while its chat adaptor spells it out.
    padding: str | None = None  # A token that some checkpoints fill the rest of the canvas with, in place of EOS.
    thought: tuple[str, ...] = ()  # The special tokens that open and close a thought, which is left out of the reply.
    mask: str | None = None  # The mask token's text, for checkpoints that do not name theirs.
    adds_mask: bool = False  # The authors' trainer appends `mask` to a tokenizer that lacks it.
    edit_ids: tuple[int, ...] = ()  # The tokens that delete a position and that split one, in that order.

    # Chat.
    is_chat: bool = False  # A checkpoint is a chat model unless its name says otherwise.
    chat_temperature: float | None = None  # The default temperature of its chat models, if they do badly at 0.
    enable_thinking: bool | None = None  # With None, the chat template decides.
    chat_template: str | None = None  # For checkpoints that have none.
    chat_openings: tuple[str, ...] = ()  # The ways in which a chat rendered by `chat_template` can begin.

    # Attention.
    shift: int = 0  # Output i predicts position i + shift.
    block_causal: Grid | None = None  # A token sees its own block and the earlier ones. With None, it sees everything.
    # Before the block that is being filled, attention is causal token by token, and output i predicts position i + 1.
    causal_context: bool = False
    block_length: int = 32
    block_multiple: int = 1  # `block_length` must be a multiple of this.

    # Decoding.
    block_steps: int | None = None  # The default steps for a block. With None, one for each token.
    pads_last_block: bool = False  # The last block is decoded whole, and the reply is then cut to `max_new_tokens`.
    schedule: Schedule = "even"
    confidence_after_filters: bool = False  # Confidence is read after temperature, top-p and top-k.
    one_block: bool = False  # By default, exact decoding fills the whole canvas as one block.
    can_cache: bool = True
    exact_likelihood: bool = False  # Likelihoods are autoregressive, and so exact instead of bounds.
    # By option, its default. An option with the trait FAMILY applies only to families that have a default for it.
    defaults: dict[str, Any] = field(default_factory=dict, hash=False)
    unused: tuple[str, ...] = ()  # The decoding options that have no effect on this family.
    # By value of the option `mode`, the fields of this record that differ from those of diffusion.
    modes: dict[str, dict[str, Any]] = field(default_factory=dict, hash=False)

    # For warnings.
    trained_length: int | None = None  # The longest sequence in training, if the config allows more.
    # By benchmark, the generative task that its chat models' published score came from.
    generative_forms: dict[str, str] = field(default_factory=dict, hash=False)

    @property
    def timed_steps(self) -> bool:
        return self.schedule == "timed"

    def in_mode(self, mode: str | None) -> "Family":
        """This record as it is under the option `mode`."""
        if mode is None or mode == "diffusion":
            return self
        if mode not in self.modes:
            raise UserError(
                f"{self.name} models decode only by diffusion, and not by {mode}. Leave {flag('mode')} out."
            )
        return replace(self, **self.modes[mode])

    def checked_block_length(self, block_length: int) -> int:
        if block_length % self.block_multiple:
            raise UserError(
                f"This {self.name} model chooses its experts for {self.block_multiple} tokens at a time, so "
                f"{option('block_length')} must be a multiple of {self.block_multiple}, and not {block_length}."
            )
        return block_length
