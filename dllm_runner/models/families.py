"""One small record for each family of models."""

from dataclasses import dataclass
from typing import Any, Literal

from dllm_runner.errors import UserError

Special = Literal["bos", "eos", "cls", "sep", "pad"]

_BERT_TEMPLATE = (
    "{% for message in messages %}"
    "{% set tag = {'system': 'SYS', 'user': 'Question', 'assistant': 'Answer'}[message.role] %}"
    "{{ '[' ~ tag ~ ']\\n' ~ message.content | trim ~ '\\n[/' ~ tag ~ ']\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '[Answer]\\n' }}{% endif %}"
)


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    # Special tokens around a prompt and its answer. A chat template brings its own instead.
    opening: Special | None = None
    closing: Special | None = None
    likelihood_closing: Special | None = None  # Follows a scored answer, with or without a template.
    eos: tuple[Special, ...] = ("eos",)
    end_of_turn: tuple[str, ...]  # As text: a base model may lack the token, and its chat adaptor spells it out.
    chat_template: str | None = None  # For checkpoints that have none.
    chat_openings: tuple[str, ...] = ()  # How that template's text begins.
    shift: int = 0  # Output i predicts position i + shift.
    timed_steps: bool = False  # Steps follow a time grid, instead of filling equal shares.
    confidence_after_filters: bool = False  # Confidence is read after temperature, top-p and top-k.
    one_block: bool = False  # By default, exact decoding fills the whole canvas as one block.
    can_cache: bool = True
    top_p: float = 1.0
    remasking: str = "low_confidence"


LLADA = Family(name="llada", end_of_turn=("<|eot_id|>",))
DREAM = Family(
    name="dream",
    opening="bos",
    likelihood_closing="eos",
    end_of_turn=("<|im_end|>",),
    shift=1,
    timed_steps=True,
    confidence_after_filters=True,
    one_block=True,
    top_p=0.95,
    remasking="entropy",
)
BERT = Family(
    name="bert",
    opening="cls",
    closing="sep",
    eos=("sep", "pad"),
    end_of_turn=("\n[/Answer]", "[/Answer]"),
    chat_template=_BERT_TEMPLATE,
    chat_openings=("[SYS]\n", "[Question]\n"),
    can_cache=False,
)


def detect_family(config: dict[str, Any], name: str) -> Family:
    model_type = str(config.get("model_type", ""))
    for family in (LLADA, DREAM):
        if model_type.lower() == family.name:
            return family

    from transformers.models.auto import modeling_auto  # Slow to import, and needed only from here on.

    one_way = config.get("is_decoder") or config.get("is_encoder_decoder")
    if model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not one_way:
        return BERT
    if one_way or model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise UserError(
            f"{name} is an autoregressive model ({model_type}), not a diffusion model. "
            "Score it with lm-eval itself: lm_eval --model hf."
        )
    raise UserError(
        f"{name} has model_type {model_type!r}, which is not supported. "
        "Choose a LLaDA or Dream model, or a masked language model such as ModernBERT."
    )
