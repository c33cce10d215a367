"""A checkpoint that one of lm-eval's classes loads, such as hf or vllm."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import jinja2
import xxhash
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import resolve_max_length
from transformers import AutoConfig, AutoTokenizer

from dllm_runner.answers import Answer, Cost, FinishReason
from dllm_runner.backends.calls import Call, Chat
from dllm_runner.backends.model_class import ModelClass
from dllm_runner.errors import UserError, explain
from dllm_runner.log import RunLog
from dllm_runner.models.checkpoint import compare_bases, locate_both
from dllm_runner.models.detection import choose_family
from dllm_runner.models.placement import choose_placements
from dllm_runner.models.sources import MODEL_WEIGHTS, Source, digest_files
from dllm_runner.models.tokenizer import has_tokenizer
from dllm_runner.options import Options

_OPTION_OF = {"pretrained": "model", "peft": "adaptor", "revision": "revision"}  # By its name in lm-eval.


class Baseline(ModelClass):
    def __init__(self, backend: str, options: Options) -> None:
        options = _with_checkpoint_as_options(options)
        super().__init__(backend, replace(options, model=None))
        self._source, self._adaptor = locate_both(options)
        self._source.require("config.json", "a model")
        if self._adaptor and "peft" not in self._parameters:
            raise UserError(f"The backend {backend} takes no adaptor. Merge it into its base, or use --backend hf.")
        self.name = self._source.name
        self.honoured |= {*_OPTION_OF.values(), "enable_thinking"}
        sources = [self._adaptor.source, self._source] if self._adaptor else [self._source]
        self.folders = [source.folder for source in sources]
        if self._adaptor:
            self.warnings += [*compare_bases(self._source, self._adaptor), *self._adaptor.untrained_warnings()]
        if issubclass(self._class, HFLM):
            self._place(options)
            self.warnings += self._diffusion_warnings(sources)

        own = self._adaptor and has_tokenizer(self._adaptor.source)
        self._adaptors_tokenizer = {"tokenizer": str(sources[0].folder)} if own else {}
        arguments = self._arguments_to_load()
        shared = {name: arguments[name] for name in ("revision", "trust_remote_code") if name in arguments}
        shared.setdefault("trust_remote_code", False)  # Otherwise transformers asks on the terminal.
        try:
            self._config = AutoConfig.from_pretrained(arguments["pretrained"], **shared)
            place = arguments.get("tokenizer") or arguments["pretrained"]
            self._tokenizer = AutoTokenizer.from_pretrained(place, **shared)
        except (OSError, TypeError, ValueError) as error:
            raise UserError(f"transformers cannot open {self.name} ({explain(error)})") from error
        self.chat_template = self._tokenizer.chat_template and self._tokenizer.get_chat_template()
        limit = arguments.get("max_length") or arguments.get("max_model_len")
        self.max_length: int = limit or resolve_max_length(self._config, self._tokenizer, default=2048)
        self._count = lru_cache(maxsize=4)(self._count_tokens)  # A question's choices come in a row.

    @cached_property
    def _digest(self) -> str:
        return digest_files([*self._source.weight_files(MODEL_WEIGHTS), self._source.folder / "config.json"])

    def check_weights(self, log: RunLog) -> None:
        log.note(f"Checking the weights of {self.name}")
        self._source.weight_files(MODEL_WEIGHTS)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {
            "path": str(self._source.folder),
            "family": self._config.model_type,
            "revision": self._source.revision,
            "digest": self._digest,
            "dtype": self.arguments.get("dtype"),
            "max_length": self.max_length,
        }

    def describe_adaptor(self) -> dict[str, Any] | None:
        return self._adaptor.describe() if self._adaptor else None

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | {
            "model": self._digest,
            "adaptor": self._adaptor and self._adaptor.digest,
            "tokenizer": xxhash.xxh3_128_hexdigest(json.dumps(self._tokenizer.get_vocab(), sort_keys=True).encode()),
            "generation_config": self._source.read_json("generation_config.json"),
        }

    def _place(self, options: Options) -> None:
        """On the device, and in the dtype, that a diffusion model would get."""
        self.placements = choose_placements(replace(options, device=self.arguments.get("device")))[:1]
        if "," in self.arguments.get("device", ""):
            raise UserError(
                f"The backend {self.backend} takes one device. To spread the model, choose the GPUs with "
                "CUDA_VISIBLE_DEVICES and pass --model-parallel."
            )
        self.arguments["device"] = str(self.placements[0].devices[0])
        self.arguments.setdefault("dtype", self.placements[0].dtype_name)

    def _diffusion_warnings(self, sources: list[Source]) -> Iterator[str]:
        try:
            family = choose_family(Options(), self._source.read_json("config.json"), sources, [], [])
        except UserError:
            return
        yield (
            f"{sources[0].name} is a {family.name} diffusion model, and {self.title} reads it from left to right, "
            "so the scores mean little. Leave --backend out."
        )

    def _arguments_to_load(self) -> dict[str, Any]:
        source = self._source
        # A checkpoint's own code is not among the files that we download.
        by_name = source.revision and self.arguments.get("trust_remote_code")
        place = (
            {"pretrained": source.name, "revision": source.revision} if by_name else {"pretrained": str(source.folder)}
        )
        adaptor = {"peft": str(self._adaptor.source.folder)} if self._adaptor else {}
        return self._adaptors_tokenizer | self.arguments | place | adaptor

    def _render_chat(self, options: Options, messages: Chat, add_generation_prompt: bool = True) -> str:
        if not self.chat_template:
            raise UserError(f"{self.name} has no chat template. Pass --no-apply-chat-template.")
        variables = {name: value for name, value in self.arguments.items() if name == "enable_thinking"}
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **(self.arguments.get("chat_template_args") or {}) | variables | self._template_variables(options),
            )
        except (jinja2.TemplateError, ValueError) as error:
            raise UserError(
                f"The chat template failed ({explain(error)}). Change the prompt, or turn it off."
            ) from error

    def _fit(self, call: Call) -> tuple[Call, bool]:
        if call.kind == "loglikelihood_rolling":
            return call, False
        prompt, rest = call.arguments
        if call.kind == "loglikelihood" and not rest:  # lm-eval fails on it.
            rest = self._tokenizer.eos_token
            call = replace(call, arguments=(prompt, rest))
        # The last token of a continuation is predicted, and never fed.
        reply = rest["max_gen_toks"] if call.kind == "generate_until" else self._count_tokens(rest) - 1
        room = self.max_length - (0 if self._config.is_encoder_decoder else reply)
        if room < 1:
            remedy = "Lower --max-new-tokens" if call.kind == "generate_until" else "Leave this task out"
            raise UserError(f"A reply of {reply} tokens leaves no room in the model's {self.max_length}. {remedy}.")
        return call, self._count(prompt) > room

    def _reply(self, call: Call, text: str, seconds: float) -> Answer:
        """lm-eval returns only the text, so its length stands for the reason."""
        tokens = self._count_tokens(text)
        reason: FinishReason = "length" if tokens >= call.arguments[1]["max_gen_toks"] else "stop"
        return Answer(reason, Cost(reply_tokens=tokens, seconds=seconds), text=text)

    def _count_tokens(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _with_checkpoint_as_options(options: Options) -> Options:
    """So that a checkpoint that is named in lm-eval's way is found, checked and recorded like any other."""
    arguments, named = dict(options.backend_args or {}), {}
    for name, option in _OPTION_OF.items():
        if name in arguments:
            named[option] = str(arguments.pop(name))
            if getattr(options, option) not in (None, named[option]):
                raise UserError(
                    f"{option} is {getattr(options, option)}, and backend_args has another {name}. Keep one."
                )
    return replace(options, backend_args=arguments, **named)  # type: ignore[arg-type]
