"""A checkpoint that one of lm-eval's classes loads, such as hf or vllm."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import jinja2
import xxhash
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import resolve_max_length
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from dllm_runner.engine.backends.calls import Call
from dllm_runner.engine.backends.model_class import ModelClass
from dllm_runner.engine.model import Chat, Encoded
from dllm_runner.engine.runner import Runner
from dllm_runner.errors import UserError, explain
from dllm_runner.families.thinking import is_marker
from dllm_runner.models.adaptor import Adaptor
from dllm_runner.models.checkpoint import compare_bases, locate_both
from dllm_runner.models.detection import choose_family
from dllm_runner.models.hub_kernels import import_bitsandbytes
from dllm_runner.models.placement import choose_placements
from dllm_runner.models.sources import MODEL_WEIGHTS, Source, digest_files
from dllm_runner.models.tokenizer import has_tokenizer
from dllm_runner.models.training import tuning_of
from dllm_runner.options import Options
from dllm_runner.results import upgrade
from dllm_runner.results.answers import Answer, Cost, FinishReason
from dllm_runner.wording import flag

# The option that each of lm-eval's arguments stands for.
_OPTION_OF = {"pretrained": "model", "peft": "adaptor", "lora_local_path": "adaptor", "revision": "revision"}
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)  # The values of max_lora_rank that vLLM takes, from its default up.
_TOKEN_IDS = ("bos", "eos", "pad", "decoder_start", "forced_bos")  # The ids that a generation config must keep.


class Baseline(ModelClass):
    has_tokenizer = True
    max_length: int

    def __init__(self, backend: str, options: Options, note: Callable[[str], None]) -> None:
        options = _with_checkpoint_as_options(options)
        super().__init__(backend, replace(options, model=None), note)
        self._source, self._adaptor = locate_both(options, self.notes.append)
        self._source.require("config.json", "a model")
        self._adaptor_arguments = self._arguments_for(self._adaptor) if self._adaptor else {}
        self.name = self._source.name
        self.honoured |= {*_OPTION_OF.values(), "enable_thinking"}
        self._keeps_generation_config = upgrade.has_first_defaults(options)
        sources = [self._adaptor.source, self._source] if self._adaptor else [self._source]
        self.folders = [source.folder for source in sources]
        self.tuning = options.tuning or tuning_of(sources, None)
        self.names = [name for source in sources for name in source.names]
        if self._adaptor:
            self.warnings += [*compare_bases(self._source, self._adaptor), *self._adaptor.untrained_warnings()]
        if issubclass(self._class, HFLM):
            self._place(options)
            self.warnings += self._diffusion_warnings(sources)

        has_its_own = self._adaptor and has_tokenizer(self._adaptor.source)
        self._adaptors_tokenizer = {"tokenizer": str(sources[0].folder)} if has_its_own else {}
        arguments = self._arguments_to_load()
        shared = {name: arguments[name] for name in ("revision", "trust_remote_code") if name in arguments}
        shared.setdefault("trust_remote_code", False)  # Otherwise transformers asks on the terminal.
        try:
            self._config = AutoConfig.from_pretrained(arguments["pretrained"], **shared)
            place = arguments.get("tokenizer") or arguments["pretrained"]
            self._tokenizer = AutoTokenizer.from_pretrained(place, **shared)
        except (OSError, TypeError, ValueError) as error:
            raise UserError(f"transformers cannot open {self.name} ({explain(error)})") from error
        if options.tuning and options.tuning.chat_template:
            self._tokenizer.chat_template = options.tuning.chat_template
        self.chat_template = self._tokenizer.chat_template and self._tokenizer.get_chat_template()
        self.can_chat = bool(self.chat_template)
        limit = arguments.get("max_length") or arguments.get("max_model_len")
        self.max_length = limit or resolve_max_length(self._config, self._tokenizer, default=2048)
        self._count = lru_cache(maxsize=4)(self.count_tokens)  # A question's choices all have one prompt.

    @cached_property
    def _digest(self) -> str:
        return digest_files([*self._source.weight_files(MODEL_WEIGHTS), self._source.folder / "config.json"])

    def check_weights(self) -> None:
        self._note(f"Checking the weights of {self.name}")
        self._source.weight_files(MODEL_WEIGHTS)

    def load(self) -> Runner:
        if self._adaptor:
            import_bitsandbytes()
        super().load()
        if isinstance(self._model, HFLM):
            self._keep_thinking_markers()
            if not self._keeps_generation_config:
                self._turn_off_generation_config()
        return self

    def describe(self) -> dict[str, Any]:
        return super().describe() | {
            "path": str(self._source.folder),
            "family": self._config.model_type,
            "revision": self._source.revision,
            "digest": self._digest,
            "dtype": self.arguments.get("dtype"),
            "max_length": self.max_length,
            "generation_config": self._source.read_json("generation_config.json")
            if self._keeps_generation_config or not issubclass(self._class, HFLM)
            else None,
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
        """Chooses the device and the dtype that a diffusion model would get."""
        self.placements = choose_placements(replace(options, device=self.arguments.get("device")))[:1]
        if "," in self.arguments.get("device", ""):
            raise UserError(
                f"The backend {self.backend} takes one device. To spread the model, choose the GPUs with "
                f"CUDA_VISIBLE_DEVICES and {flag('model_parallel', True, verb='pass')}."
            )
        self.replicas = 1
        self.arguments["device"] = str(self.placements[0].devices[0])
        self.arguments.setdefault("dtype", self.placements[0].dtype_name)

    def _turn_off_generation_config(self) -> None:
        """Otherwise the checkpoint's penalties, beams and filters, and transformers' top_k of 50, apply unrecorded."""
        network = self._model.model.get_base_model() if self._adaptor else self._model.model
        names = (f"{role}_token_id" for role in _TOKEN_IDS)
        token_ids = {name: getattr(network.generation_config, name) for name in names}
        # Each request says whether to sample. Without do_sample here, transformers would warn that top_k is unused.
        network.generation_config = GenerationConfig(**token_ids, do_sample=True, top_k=0)

    def _keep_thinking_markers(self) -> None:
        """Stops lm-eval from dropping these special tokens. Without them, thinking would pass for the answer."""
        tokenizer, decode = self._model.tokenizer, self._model.tok_decode
        special = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        dropped = {id_ for id_, text in special.items() if not is_marker(text)}

        def decode_reply(tokens: Any, skip_special_tokens: bool = True) -> Any:
            if not (skip_special_tokens and isinstance(tokens, list)):
                return decode(tokens, skip_special_tokens)
            return decode([id_ for id_ in tokens if id_ not in dropped], skip_special_tokens=False)

        if len(dropped) < len(special):
            self._model.tok_decode = decode_reply

    def _diffusion_warnings(self, sources: list[Source]) -> Iterator[str]:
        try:
            family = choose_family(Options(), self._source.read_json("config.json"), sources, [], [])
        except UserError:
            return
        yield (
            f"{sources[0].name} is a {family.name} diffusion model, and {self.title} reads it from left to right, "
            f"so the scores mean little. Leave {flag('backend')} out."
        )

    def _arguments_to_load(self) -> dict[str, Any]:
        source = self._source
        # We do not download a checkpoint's own code, so a class that needs it has to fetch the model by name.
        by_name = source.revision and self.arguments.get("trust_remote_code")
        place = (
            {"pretrained": source.name, "revision": source.revision} if by_name else {"pretrained": str(source.folder)}
        )
        # Otherwise transformers 5 downloads kernels from the Hub, and runs them.
        no_kernels = {"use_kernels": False} if issubclass(self._class, HFLM) else {}
        return no_kernels | self._adaptors_tokenizer | self._adaptor_arguments | self.arguments | place

    def _arguments_for(self, adaptor: Adaptor) -> dict[str, Any]:
        folder, config = str(adaptor.source.folder), adaptor.config
        if "peft" in self._parameters:
            return {"peft": folder}
        remedy = f"Merge it into its base, or use {flag('backend', 'hf')}."
        if "lora_local_path" not in self._parameters:
            raise UserError(f"The backend {self.backend} takes no adaptor. {remedy}")
        if config.get("init_lora_weights") in ("pissa", "olora") or config["rank_pattern"] or config["alpha_pattern"]:
            raise UserError(
                f"The backend {self.backend} applies plain LoRA, and {adaptor.source.name} changes its base on loading "
                f"or has a rank or an alpha for each layer. {remedy}"
            )
        rank = config.get("r", 0)
        return {"lora_local_path": folder, "max_lora_rank": next((most for most in _VLLM_RANKS if most >= rank), rank)}

    def render_chat(self, options: Options, messages: Chat, add_generation_prompt: bool = True) -> str:
        if not self.chat_template:
            raise UserError(f"{self.name} has no chat template. {flag('apply_chat_template', False, verb='Pass')}.")
        variables = {name: value for name, value in self.arguments.items() if name == "enable_thinking"}
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **(self.arguments.get("chat_template_args") or {}) | variables | self.template_variables(options),
            )
        except (jinja2.TemplateError, ValueError) as error:
            raise UserError(
                f"The chat template failed ({explain(error)}). Change the prompt, or turn it off."
            ) from error

    def fit(self, call: Call) -> Encoded:
        if call.kind == "loglikelihood_rolling":
            return Encoded(call, truncated=False)
        prompt, rest = call.arguments
        if call.kind == "loglikelihood" and not rest:  # lm-eval fails on an empty continuation.
            rest = self._tokenizer.eos_token
            call = replace(call, arguments=(prompt, rest))
        # The last token of a continuation is predicted, and never fed.
        reply = rest["max_gen_toks"] if call.kind == "generate_until" else self.count_tokens(rest) - 1
        room = self.max_length - (0 if self._config.is_encoder_decoder else reply)
        if room < 1:
            remedy = f"Lower {flag('max_new_tokens')}" if call.kind == "generate_until" else "Leave this task out"
            raise UserError(f"A reply of {reply} tokens leaves no room in the model's {self.max_length}. {remedy}.")
        return Encoded(call, truncated=self._count(prompt) > room)

    def _reply(self, call: Call, text: str, seconds: float) -> Answer:
        """lm-eval returns only the text, so its length has to tell whether it was cut off."""
        tokens = self.count_tokens(text)
        reason: FinishReason = "length" if tokens >= call.arguments[1]["max_gen_toks"] else "stop"
        return Answer(reason, Cost(reply_tokens=tokens, seconds=seconds), text=text)

    def count_tokens(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _with_checkpoint_as_options(options: Options) -> Options:
    """Moves arguments such as `pretrained` into our options, so that the checkpoint is checked and recorded."""
    arguments, named = dict(options.backend_args or {}), {}
    for name, option in _OPTION_OF.items():
        if name in arguments:
            named[option] = str(arguments.pop(name))
            if getattr(options, option) not in (None, named[option]):
                raise UserError(
                    f"{option} is {getattr(options, option)}, and backend_args has another {name}. Keep one."
                )
    return replace(options, backend_args=arguments, **named)  # type: ignore[arg-type]
