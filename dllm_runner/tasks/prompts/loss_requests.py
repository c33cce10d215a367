"""The requests of a loss task. They score the tokens that a trainer would, so that the two losses can be compared."""

import re
from collections.abc import Callable
from typing import Any

from lm_eval.api.instance import Instance

from dllm_runner.engine.model import Encoded, Model, PromptEncoder, RequestOrigin
from dllm_runner.engine.requests import Likelihood
from dllm_runner.errors import UserError
from dllm_runner.options import Options
from dllm_runner.scoring.documents import Document
from dllm_runner.tasks.prompts.prompt_guard import MARKER

_ANSWER = "\ue000"  # A private character, which stands for the answer in a rendered chat.


def loss_encoding(
    model: Model, options: Options, encoder: PromptEncoder
) -> Callable[[Instance, RequestOrigin], Encoded]:
    """In a chat, an answer is scored with the tokens that end its turn. In plain text, with the space before it."""
    if not model.has_tokenizer:
        raise UserError(
            f"a loss is counted per token, and we do not have the tokenizer of {model.name}. "
            "Name the model's folder or Hub id."
        )
    chat = bool(options.apply_chat_template)
    before, after = ("", _end_of_turn(model, options)) if chat else (" ", "")

    def encode(instance: Instance, origin: RequestOrigin) -> Encoded:
        arguments = instance.args
        if instance.request_type == "loglikelihood":
            arguments = (arguments[0], f"{before}{arguments[1]}{after}")
        return encoder.encode(instance.request_type, arguments, origin, chat=chat, greedy=False)

    return encode


def count_scored_tokens(document: Document, model: Model) -> int:
    request: Any = next(iter(document.requests.values()))
    if isinstance(request, Likelihood):
        return sum(len(span.answer) for span in request.spans)
    *prompt, text = request.arguments  # A backend's call. lm-eval moves white space from the prompt to the answer.
    return model.count_tokens("".join([*prompt, text])) - model.count_tokens("".join(prompt).rstrip())


def _end_of_turn(model: Model, options: Options) -> str:
    """What the chat template writes after an answer: its first marker, such as <|im_end|>, with the space around it."""
    chat = [{"role": role, "content": text} for role, text in (("user", "x"), ("assistant", _ANSWER), ("user", "x"))]
    rest = model.render_chat(options, chat).partition(_ANSWER)[2]
    return found[0] if (found := re.match(rf"\s*(?:{MARKER.pattern})\s*|\s+", rest)) else ""
