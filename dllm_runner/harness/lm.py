"""The engine as an lm-eval model, for use with `simple_evaluate` and lm-eval's own command line."""

import logging
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import xxhash
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from tqdm import tqdm

from dllm_runner.engine.engine import Engine, Group
from dllm_runner.engine.requests import Request
from dllm_runner.errors import UserError
from dllm_runner.harness.encoding import Encoder, Origin
from dllm_runner.harness.prompt_guard import guarded_renderer
from dllm_runner.harness.scorer import harness_response
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.loading import Loader, check_weights
from dllm_runner.models.placement import choose_placements
from dllm_runner.options import SPECS, Options

logger = logging.getLogger(__name__)
_SECTIONS = ("Model", "Decoding", "Hardware")
_ALSO = ("apply_chat_template", "chat_template", "mc_num", "seed", "show_progress")


class DiffusionLM(LM):
    """Takes the options of `dllm-eval run` that concern the model, its decoding and the hardware."""

    def __init__(self, model: Any = None, adaptor: Any = None, *, pretrained: Any = None, **options: Any) -> None:
        super().__init__()
        if model is not None and pretrained is not None:
            raise UserError("pretrained is another name for model. Pass only one of them.")
        self.options = Options.parse({"model": pretrained if model is None else model, "adaptor": adaptor, **options})
        for name in self.options.given():
            if SPECS[name].section not in _SECTIONS and name not in _ALSO:
                raise UserError(f"{name} is an option of a run, not of a model. Pass it to lm-eval, or use evaluate.")
        self._placement, *others = choose_placements(self.options)
        if others and "," in (self.options.device or ""):
            raise UserError("DiffusionLM runs one replica. Name one device, or use evaluate for a replica on each.")
        self._device = self._placement.devices[0]
        self._checkpoint = open_checkpoint(self.options)
        check_weights(self._checkpoint)
        for warning in self._checkpoint.warnings:
            logger.warning(warning)
        self._encoder = Encoder(self._checkpoint, self.options)
        denoiser = Loader().load(self._checkpoint, self._placement)
        self._engine = Engine.for_checkpoint(denoiser, self._checkpoint, self.options.batch_size)
        self._rendered: set[int] = set()

    def generate_until(self, requests: list[Instance]) -> list[str]:
        return self._answer("generate_until", requests)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return self._answer("loglikelihood", requests)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return self._answer("loglikelihood_rolling", requests)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        prompt = guarded_renderer(self._checkpoint)(chat_history, add_generation_prompt)
        self._rendered.add(hash(prompt))
        return prompt

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._checkpoint.tokenizer.chat_template if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """lm-eval names its cache of rendered prompts after this."""
        tokenizer = self._checkpoint.tokenizer
        return xxhash.xxh3_64_hexdigest(f"{tokenizer.digest} {tokenizer.chat_template}".encode())

    def get_model_info(self) -> dict[str, Any]:
        return {
            "model_family": self._checkpoint.family.name,
            "model_revision": self._checkpoint.source.revision,
            "model_dtype": self._placement.dtype_name,
            "dllm_options": self.options.given(),
        }

    def _answer(self, kind: str, instances: list[Instance]) -> list[Any]:
        responses: list[Any] = [None] * len(instances)
        with tqdm(total=len(instances), desc=kind, disable=not self.options.show_progress) as bar:
            for update in self._engine.run(self._groups(kind, instances)):
                for key, answer in update.finished.items():
                    responses[int(key)] = harness_response(kind, answer)
                    self.cache_hook.add_partial(kind, instances[int(key)].args, responses[int(key)])
                bar.set_postfix_str(f"next {max(update.in_flight.values(), default=0):.0%}", refresh=False)
                bar.update(len(update.finished))
        return responses

    def _groups(self, kind: str, instances: list[Instance]) -> Iterator[Group]:
        seen: Counter[tuple[Any, ...]] = Counter()  # Repeats arrive as the same request again, with no number.
        truncated = 0
        for _, members in groupby(enumerate(instances), lambda item: item[1].args[0]):
            group: dict[str, Request] = {}
            for position, instance in members:
                identity = (instance.task_name, instance.doc_id, instance.idx, hash(repr(instance.args)))
                origin = Origin(instance.task_name, instance.doc_id, seen[identity])
                seen[identity] += 1
                chat = self._is_chat(instance.args[0])
                group[str(position)], cut = self._encoder.encode(kind, instance.args, origin, chat=chat, greedy=True)
                truncated += cut
            yield group
        if truncated:
            logger.warning(
                "%d prompts were cut from the left to fit %d tokens.", truncated, self._checkpoint.max_length
            )

    def _is_chat(self, prompt: str) -> bool:
        """lm-eval does not say whether it used the template, and its prompts may come from an earlier process."""
        if self.options.apply_chat_template is not None:
            return self.options.apply_chat_template
        return hash(prompt) in self._rendered or prompt.startswith(self._checkpoint.chat_openings)
