"""A user's own lm-eval model class, named as FILE.py:CLASS. It is for methods that bring their own network."""

import logging
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from lm_eval.api.model import LM
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from dllm_runner.engine.backends.calls import Call
from dllm_runner.engine.backends.model_class import ModelClass, parameters_of
from dllm_runner.engine.model import Chat
from dllm_runner.errors import UserError
from dllm_runner.models.sources import Source, digest_files
from dllm_runner.models.training import tuning_of
from dllm_runner.options import Options
from dllm_runner.results.answers import Answer, Cost
from dllm_runner.samplers.loading import Sampler, load_from_file
from dllm_runner.wording import flag

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".npy", ".npz")
_COUNTS = ("forward_passes", "tokens_fed", "reply_tokens")  # The attributes that a reply may carry.


class UsersClass(ModelClass):
    may_draw_at_random = True

    def __init__(self, backend: str, options: Options, note: Callable[[str], None]) -> None:
        file, _, name = backend.rpartition(":")
        if not file.endswith(".py"):
            raise UserError(f"Name the class in that file too: {flag('backend', f'{backend}:CLASS', verb='pass')}.")
        self._code = load_from_file(Path(file).expanduser().resolve(), name, role="backend", kind="class")
        model_class: Any = self._code.function
        if LM not in getattr(model_class, "__mro__", ()):
            raise UserError(f"{self._code.name} is no lm-eval model class. Derive it from lm_eval.api.model.LM.")
        if missing := sorted(model_class.__abstractmethods__):
            raise UserError(
                f"{self._code.name} lacks {', '.join(missing)}, which every lm-eval model class must define. "
                "One that no task calls may raise NotImplementedError."
            )
        parameters = parameters_of(model_class)
        names = {"model": next((name for name in ("pretrained", "model_path") if name in parameters), "model")}
        names |= {
            option: name for option, name in (("adaptor", "peft"), ("revision", "revision")) if name in parameters
        }
        super().__init__(self._code.name, options, note, model_class, names)
        self.can_chat = model_class.apply_chat_template is not LM.apply_chat_template
        self.folders = [path for path in self._local_paths().values() if path.is_dir()]
        self._checkpoint = self._local_paths().get(names["model"])
        if self._checkpoint in self.folders:
            self.tuning = options.tuning or tuning_of([Source(self.name, self._checkpoint)], None)

    def render_chat(self, options: Options, messages: Chat, add_generation_prompt: bool = True) -> str:
        if not self.can_chat:
            raise UserError(
                f"{self.backend} has no apply_chat_template method. Add one, or "
                f"{flag('apply_chat_template', False, verb='pass')}."
            )
        return super().render_chat(options, messages, add_generation_prompt)

    def settings(
        self, options: Options, sampler: Sampler | None, *, generates: bool, scores_likelihoods: bool
    ) -> dict[str, Any]:
        """We cannot know whether the class approximates, so nothing is marked exact."""
        settings = super().settings(options, sampler, generates=generates, scores_likelihoods=False)
        return settings | {"backend_digest": self._code.digest}

    def describe(self) -> dict[str, Any]:
        weights = {"path": str(self._checkpoint), "revision": None, "digest": self._weights_digest}
        return super().describe() | (weights if self._checkpoint else {})

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | {"backend_source": self._code.digest, "weights": self._weights_digest}

    def _running(self) -> AbstractContextManager[object]:
        assert self._code.own_modules
        return self._code.own_modules.in_place()

    def _local_paths(self) -> dict[str, Path]:
        """By argument, the file or folder that it names."""
        paths = {}
        for name, value in sorted(self.arguments.items()):
            with suppress(OSError, RuntimeError, ValueError):  # Text that cannot be a path.
                if value and isinstance(value, str) and (path := Path(value).expanduser()).exists():
                    paths[name] = path
        return paths

    @cached_property
    def _weights_digest(self) -> str | None:
        """Covers the weights in each file or folder that an argument names, so that retraining them ends a resume."""
        places = (sorted(path.iterdir()) if path.is_dir() else [path] for path in self._local_paths().values())
        files = [file for place in places for file in place if file.suffix in _WEIGHT_SUFFIXES and file.is_file()]
        return digest_files(files) if files else None

    def _read(self, call: Call, response: Any, seconds: float) -> Answer:
        answer = super()._read(call, response, seconds)
        if answer.text is None:
            return replace(answer, finish_reason="estimated")
        counts = {name: self._count(response, name) for name in _COUNTS if hasattr(response, name)}
        if "reply_tokens" not in counts and self._encode:
            counts["reply_tokens"] = len(self._encode(answer.text))
        return replace(answer, cost=Cost(**counts, seconds=seconds))

    def _count(self, response: Any, name: str) -> int:
        try:
            if (count := operator.index(getattr(response, name))) >= 0:
                return count
        except TypeError:
            pass
        raise UserError(
            f"A reply of {self.backend} has {name}={getattr(response, name)!r:.40}. Make it a whole number from 0 up."
        )

    @cached_property
    def _encode(self) -> Callable[[str], list[int]] | None:
        """For counting a reply's tokens: the class's own tokenizer, or else the one in the model's folder."""
        tokenizer = getattr(self._model, "tokenizer", None)
        if isinstance(tokenizer, PreTrainedTokenizerBase):
            return partial(tokenizer.encode, add_special_tokens=False, verbose=False)
        if own := getattr(self._model, "tok_encode", None):
            return own
        if not isinstance(tokenizer, Tokenizer):
            files = (folder / "tokenizer.json" for folder in self.folders)
            tokenizer = next((Tokenizer.from_file(str(file)) for file in files if file.is_file()), None)
        if tokenizer:
            return lambda text: tokenizer.encode(text, add_special_tokens=False).ids
        logging.getLogger(__name__).warning(
            "%s has no `tokenizer` or `tok_encode`, so its replies' tokens are not counted.", self.backend
        )
        return None
