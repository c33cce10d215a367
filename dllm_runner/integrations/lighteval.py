"""The engine as a custom Lighteval model."""

from itertools import islice
from types import SimpleNamespace
from typing import Any, ClassVar

from lighteval.models.abstract_model import LightevalModel
from lighteval.models.model_output import ModelResponse
from lighteval.tasks.prompt_manager import PromptManager

from dllm_runner.engine.requests import Generation, Likelihood
from dllm_runner.errors import UserError
from dllm_runner.integrations.recipe_options import model_options
from dllm_runner.integrations.responder import Question, Responder, Response

_PARAMETERS = {"stop_tokens": "until"} | {
    name: name for name in ("max_new_tokens", "temperature", "top_p", "top_k", "seed")
}


class DiffusionModel(LightevalModel):
    """Lighteval passes on only the model's name, so a subclass sets `options`: `DiffusionLM`'s, and a recipe."""

    options: ClassVar[dict[str, Any]] = {}

    def __init__(self, config: Any) -> None:
        parameters = config.generation_parameters.model_dump(exclude_unset=True, exclude_none=True)
        if unknown := sorted(parameters.keys() - _PARAMETERS.keys()):
            raise UserError(f"A diffusion model has no use for {', '.join(unknown)}. Leave it out.")
        given = {_PARAMETERS[name]: value for name, value in parameters.items()}
        self.config = config
        self._responder = Responder(model_options({"model": config.model_name, **self.options, **given}))
        self._chat = bool(self._responder.options.apply_chat_template)
        self._prompts = PromptManager(self._chat, system_prompt=config.system_prompt)
        # The pipeline needs a cache object. Lighteval's own ignores our options, and would give stale answers.
        self._cache = SimpleNamespace(_init_registry=lambda registry: None)

    @property
    def tokenizer(self) -> Any:
        return self._responder.checkpoint.tokenizer

    @property
    def add_special_tokens(self) -> bool:
        return False

    @property
    def max_length(self) -> int:
        return self._responder.checkpoint.max_length

    def greedy_until(self, docs: list[Any]) -> list[ModelResponse]:
        if any(doc.num_samples > 1 for doc in docs) and not self._responder.options.temperature:
            raise UserError("The task takes several samples, which would all be the same. Set a temperature above 0.")
        questions = []
        for doc in docs:
            # As with Lighteval's own models, a chat model ignores stop strings and stops at the end of its turn.
            stops = () if self._chat else doc.stop_sequences
            length = doc.generation_size if (doc.generation_size or 0) > 0 else None
            questions.append([self._ask(doc, {"max_gen_toks": length, "until": stops})] * doc.num_samples)
        return self._answer("generate_until", questions)

    def loglikelihood(self, docs: list[Any]) -> list[ModelResponse]:
        questions = [[self._ask(doc, choice, index) for index, choice in enumerate(doc.choices)] for doc in docs]
        return self._answer("loglikelihood", questions)

    def loglikelihood_rolling(self, docs: list[Any]) -> list[ModelResponse]:
        questions = [[Question((doc.query,), task=doc.task_name, doc_id=int(doc.id))] for doc in docs]
        return self._answer("loglikelihood_rolling", questions)

    def _ask(self, doc: Any, second_argument: Any, choice: int | None = None) -> Question:
        if doc.images:
            raise UserError(f"{doc.task_name} has images, and these models read only text. Leave it out.")
        if self._chat:
            prompt = self._responder.render_chat(self._prompts.prepare_prompt_api(doc))
        else:
            prompt = self._prompts.prepare_prompt(doc)
        return Question((prompt, second_argument), self._chat, doc.task_name, int(doc.id), choice)

    def _answer(self, kind: str, by_document: list[list[Question]]) -> list[ModelResponse]:
        questions = [question for group in by_document for question in group]
        responses = iter(self._responder.in_order(kind, questions, greedy=kind == "loglikelihood"))
        return [self._gather(group[0].arguments[0], list(islice(responses, len(group)))) for group in by_document]

    def _gather(self, prompt: str, responses: list[Response]) -> ModelResponse:
        gathered = ModelResponse(input=prompt)
        for _, request, answer in responses:
            if isinstance(request, Generation):
                gathered.input_tokens = list(request.prompt)
                gathered.text.append(answer.text)
                gathered.output_tokens.append(list(self.tokenizer.encode(answer.text)))
            elif isinstance(request, Likelihood):
                gathered.input_tokens = [token for span in request.spans[:1] for token in span.prompt]
                gathered.logprobs.append(answer.loglikelihood)
                gathered.argmax_logits_eq_gold.append(bool(answer.is_greedy))
                gathered.output_tokens.append([token for span in request.spans for token in span.answer])
        return gathered
