"""The engine as an lm-eval model, for use with `simple_evaluate` and lm-eval's own command line."""

import logging
from typing import Any

import xxhash
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from dllm_runner.engine.task_settings import ignored_arguments, thinking_switch
from dllm_runner.errors import UserError
from dllm_runner.integrations.responder import Question, Responder
from dllm_runner.options import Options
from dllm_runner.scoring.scorer import lm_eval_response

logger = logging.getLogger(__name__)


class DiffusionLM(LM):
    """Takes the options of `dllm-eval run` that concern the model, its decoding and the hardware."""

    _is_alone = True  # One replica, in this process.
    _checks_greedy = True  # lm-eval does not say whether a metric reads `is_greedy`.

    def __init__(self, model: Any = None, adaptor: Any = None, *, pretrained: Any = None, **options: Any) -> None:
        super().__init__()
        if model is not None and pretrained is not None:
            raise UserError("pretrained is another name for model. Pass only one of them.")
        self.options = Options.parse({"model": pretrained if model is None else model, "adaptor": adaptor, **options})
        self._responder = Responder(self.options, alone=self._is_alone)
        self._checkpoint, self._placement = self._responder.checkpoint, self._responder.model.placements[0]
        self._device = self._placement.devices[0]
        self._rendered: set[int] = set()

    def generate_until(self, requests: list[Instance]) -> list[str]:
        if ignored := sorted({name for request in requests for name in ignored_arguments(request.args[1])}):
            logger.warning("A diffusion model has no use for the task's %s.", ", ".join(ignored))
        return self._answer("generate_until", requests)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return self._answer("loglikelihood", requests)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return self._answer("loglikelihood_rolling", requests)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        prompt = self._responder.render_chat(chat_history, add_generation_prompt)
        self._rendered.add(hash(prompt))
        return prompt

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._checkpoint.tokenizer.chat_template if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """lm-eval names its cache of rendered prompts after this."""
        tokenizer, thinking = self._checkpoint.tokenizer, thinking_switch(self.options, self._checkpoint.family)
        return xxhash.xxh3_64_hexdigest(f"{tokenizer.digest} {tokenizer.chat_template} {thinking}".encode())

    def get_model_info(self) -> dict[str, Any]:
        return {
            "model_family": self._checkpoint.family.name,
            "model_revision": self._checkpoint.source.revision,
            "model_dtype": self._placement.dtype_name,
            "dllm_options": self.options.given(),
            "dllm_cost": self._responder.reply_costs,
        }

    def _answer(self, kind: str, instances: list[Instance]) -> list[Any]:
        questions = [
            Question(instance.args, self._is_chat(instance.args[0]), instance.task_name, instance.doc_id, instance.idx)
            for instance in instances
        ]
        responses: list[Any] = [None] * len(instances)
        for position, _, answer in self._responder.respond(kind, questions, greedy=self._checks_greedy):
            responses[position] = lm_eval_response(kind, answer)
            self.cache_hook.add_partial(kind, instances[position].args, responses[position])
        return responses

    def _is_chat(self, prompt: str) -> bool:
        """Whether a prompt went through the chat template. lm-eval does not say, and may have cached the prompt."""
        if self.options.apply_chat_template is not None:
            return self.options.apply_chat_template
        return hash(prompt) in self._rendered or prompt.startswith(self._checkpoint.chat_openings)
