"""The engine as an OpenCompass model."""

import logging
from collections import Counter
from typing import Any

import numpy as np
from opencompass.models.base import BaseModel
from opencompass.models.base_api import APITemplateParser

from dllm_runner.engine.requests import Likelihood
from dllm_runner.errors import UserError
from dllm_runner.integrations.recipe_options import model_options
from dllm_runner.integrations.responder import Question, Responder

logger = logging.getLogger(__name__)
_ROLES = {"HUMAN": "user", "BOT": "assistant", "SYSTEM": "system"}
_TURNS = {
    "round": [{"role": "HUMAN", "api_role": "HUMAN"}, {"role": "BOT", "api_role": "BOT", "generate": True}],
    "reserved_roles": [{"role": "SYSTEM", "api_role": "SYSTEM"}],
}


class DiffusionModel(BaseModel):
    """`path` is the model. `options` are `DiffusionLM`'s, with `recipe` and `recipe_task`."""

    def __init__(self, path: str | None = None, max_seq_len: int | None = None, **options: Any) -> None:
        defaults = {"model": path, "max_length": max_seq_len, "show_progress": False}
        self._responder = Responder(model_options(defaults | options))
        checkpoint = self._responder.checkpoint
        super().__init__(path=checkpoint.source.name, max_seq_len=checkpoint.max_length)
        self._tokenizer, self._chat = checkpoint.tokenizer, bool(self._responder.options.apply_chat_template)
        if self._chat:
            self.template_parser = APITemplateParser(_TURNS)
        self._times_asked: Counter[int] = Counter()
        self._has_warned = False

    def generate(self, inputs: list[Any], max_out_len: int, stopping_criteria: list[str] | None = None) -> list[str]:
        arguments = {"max_gen_toks": max_out_len, "until": stopping_criteria}
        questions = []
        for prompt in map(self._render, inputs):
            # For pass@k the same prompt comes again, in any batch, and must get other draws.
            self._times_asked[hash(prompt)] += 1
            questions.append(Question((prompt, arguments), self._chat, doc_id=self._times_asked[hash(prompt)]))
        return [str(response.answer.text) for response in self._responder.in_order("generate_until", questions)]

    def get_loglikelihood(self, inputs: list[str], conts: list[str]) -> np.ndarray:
        """The log-likelihood of each continuation, which its input ends with."""
        self._refuse_chat()
        pairs = []
        for text, continuation in zip(inputs, conts, strict=True):
            if not text.endswith(continuation):
                raise UserError(f"The prompt must end with its continuation, {continuation!r}. Check the template.")
            pairs.append((text.removesuffix(continuation), continuation))
        return self._likelihoods(pairs)[0]

    def get_ppl(self, inputs: list[str], mask_length: list[int] | None = None) -> np.ndarray:
        """The mean loss of each input's tokens, after its first `mask_length`."""
        self._refuse_chat()
        if mask_length is None and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "PPLInferencer scores the whole prompt, and the noise of that estimate can outweigh the difference "
                "between choices. Prefer a generative or LLInferencer config, or raise mc_num."
            )
        pairs = []
        for text, skipped in zip(inputs, mask_length or [0] * len(inputs), strict=True):
            offsets = self._tokenizer.backend.encode(text, add_special_tokens=False).offsets[:skipped]
            end = offsets[-1][1] if offsets else 0
            pairs.append((text[:end], text[end:]))
        totals, lengths = self._likelihoods(pairs)
        return -totals / np.maximum(lengths, 1)

    def get_token_len(self, prompt: Any) -> int:
        return len(self._tokenizer.encode(self._render(prompt)))

    def get_token_len_from_template(self, templates: Any, mode: str = "ppl") -> Any:
        """OpenCompass's own method would count the tokens in a conversation's `repr`."""
        if type(templates) is list:  # One conversation is a subclass of list.
            return [self.get_token_len_from_template(template, mode) for template in templates]
        return self.get_token_len(self.parse_template(templates, mode))

    def _render(self, prompt: Any) -> str:
        if not self._chat:
            if not isinstance(prompt, str):  # A raw template's messages.
                return "\n".join(turn["content"] for turn in prompt if turn["content"])
            return prompt
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages: list[dict[str, str]] = []
        for turn in turns:
            role, content = _ROLES.get(turn["role"], turn["role"]), turn.get("content") or turn.get("prompt")
            if content and messages and messages[-1]["role"] == role:
                messages[-1]["content"] += f"\n{content}"
            elif content:
                messages.append({"role": role, "content": content})
        return self._responder.render_chat(messages) if messages else ""

    def _likelihoods(self, pairs: list[tuple[str, str]]) -> tuple[np.ndarray, np.ndarray]:
        """Each continuation's log-likelihood, and its length in tokens."""
        # A question's choices come in separate calls. One doc_id gives them the same draws, so noise partly cancels.
        responses = self._responder.in_order("loglikelihood", [Question(pair, doc_id=0) for pair in pairs])
        lengths = [len(request.spans[0].answer) for _, request, _ in responses if isinstance(request, Likelihood)]
        return np.array([response.answer.loglikelihood for response in responses]), np.array(lengths)

    def _refuse_chat(self) -> None:
        if self._chat:
            raise UserError("OpenCompass's likelihood prompts are plain text. Set apply_chat_template=False for them.")
