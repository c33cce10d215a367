"""Any of lm-eval's model classes, as a backend."""

import inspect
import itertools
import math
import threading
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, SupportsFloat

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import get_model
from lm_eval.models import MODEL_MAPPING
from lm_eval.models.openai_completions import LocalCompletionsAPI

from dllm_runner.engine.backends.backend import Backend
from dllm_runner.engine.backends.calls import Call
from dllm_runner.engine.runner import Runner, Update
from dllm_runner.engine.turns import model_turn
from dllm_runner.errors import Stopped, UserError, did_you_mean, explain
from dllm_runner.families.thinking import is_only_thinking, up_to_stop
from dllm_runner.options import EIGHT_BITS, SPECS, Options
from dllm_runner.results.answers import Answer, Cost
from dllm_runner.results.secrecy import is_address, storable_address
from dllm_runner.wording import flag, run_again

# Our options that a class may take as arguments, each with its name in lm-eval.
_ARGUMENT_OF = {
    "batch_size": "batch_size",
    "device": "device",
    "dtype": "dtype",
    "max_length": "max_length",
    "model_parallel": "parallelize",
    "trust_remote_code": "trust_remote_code",
}
_RESPONSES = {"generate_until": "a string", "loglikelihood": "(a number, a bool)", "loglikelihood_rolling": "a number"}
_DOCUMENTS_FOR_AUTO = 256  # A class that sizes its own batches, as vLLM's does, needs many requests at once.


def find_class(name: str) -> type[LM]:
    try:
        return get_model(name)
    except ImportError as error:
        raise UserError(
            f"The backend {name} needs a package that is missing ({explain(error)}). Install it."
        ) from error
    except (KeyError, ValueError):
        raise UserError(
            f"lm-eval has no model class {name!r}.{did_you_mean(name, MODEL_MAPPING)} "
            "The usual ones are hf, vllm, sglang and local-completions. Name your own as FILE.py:CLASS."
        ) from None


def parameters_of(model_class: type[LM]) -> set[str]:
    """The names of a class's arguments, including those of its parent classes."""
    return {name for parent in model_class.__mro__ for name in inspect.signature(parent.__init__).parameters}  # type: ignore[misc]


def _takes(method: Callable[..., Any], keyword: str) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return any(parameter.name == keyword or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _is_response(kind: str, response: Any) -> bool:
    if kind == "loglikelihood":
        return isinstance(response, tuple | list) and len(response) == 2 and isinstance(response[0], SupportsFloat)
    return isinstance(response, str if kind == "generate_until" else SupportsFloat)


class ModelClass(Backend):
    def __init__(
        self,
        backend: str,
        options: Options,
        note: Callable[[str], None],
        model_class: type[LM] | None = None,
        argument_of: Mapping[str, str] | None = None,
    ) -> None:
        """`model_class` is for one that lm-eval does not know. `argument_of` maps further options to its arguments."""
        self._class, self._note, arguments = model_class or find_class(backend), note, dict(options.backend_args or {})
        if options.dtype in EIGHT_BITS:
            raise UserError(
                f"dtype {options.dtype} is our engine's own. Quantise through {flag('backend_args')} instead."
            )
        self._parameters = parameters_of(self._class)
        taken = {option: name for option, name in _ARGUMENT_OF.items() if name in self._parameters}
        taken |= argument_of or {"model": "model"}
        for option, name in taken.items():
            value = getattr(options, option)
            if value != SPECS[option].default and arguments.setdefault(name, value) != value:
                raise UserError(f"{option} is {value}, and backend_args has {name}={arguments[name]}. Keep one.")
        name = str(arguments.get(taken["model"]) or arguments.get("pretrained") or backend)
        super().__init__(storable_address(name) if is_address(name) else name, backend, arguments, options)
        self.honoured |= taken.keys()
        self._seed = {"seed": options.seed} if options.seed is not None and "seed" in self._parameters else {}
        self._is_vllm = any(parent.__name__ == "VLLM" for parent in self._class.__mro__)  # It may not be installed.

    def load(self) -> Runner:
        self._note(f"Starting {self.title}")
        arguments = self._seed | self._arguments_to_load()
        try:
            with self._running():
                self._model = self._class.create_from_arg_obj(arguments)
        except Exception as error:  # Each class raises its own kinds of error.
            raise UserError(f"Cannot start {self.title} ({explain(error)}). Check {flag('backend_args')}.") from error
        size = str(arguments.get("batch_size") or getattr(self._model, "batch_size", 1))
        documents = (int(size) if size.isdigit() else _DOCUMENTS_FOR_AUTO) * arguments.get("num_concurrent", 1)
        # With data parallelism, lm-eval's vllm class loads the model again for each list of requests.
        reloads = self._is_vllm and self._model.data_parallel_size > 1
        self._documents_at_once = None if reloads else documents
        return self

    def run(self, groups: Iterable[Any], cancel: threading.Event | None = None) -> Generator[Update, None, None]:
        """Asks for one batch of documents at a time, since a class returns nothing until its whole list is done."""
        remaining = iter(groups)
        while batch := list(itertools.islice(remaining, self._documents_at_once)):
            calls: dict[str, Call] = {key: call for group in batch for key, call in group.items()}
            for kind in dict.fromkeys(call.kind for call in calls.values()):
                if cancel and cancel.is_set():
                    raise Stopped
                # A model that runs in this process has a placement, and takes turns with the scorers.
                with model_turn() if self.placements else nullcontext(), self._running():
                    answers = self._answer(kind, {key: call for key, call in calls.items() if call.kind == kind})
                yield Update(answers, {})

    def _running(self) -> AbstractContextManager[object]:
        """A context for every call of the class's code."""
        return nullcontext()

    def _arguments_to_load(self) -> dict[str, Any]:
        return self.arguments

    def _answer(self, kind: str, calls: dict[str, Call]) -> dict[str, Answer]:
        began = time.monotonic()
        # A call has `chat` only if its template is applied elsewhere. That template may open the model's thinking,
        # which a stop string must not cut, so such a call is sent without them.
        responses = self._ask(kind, {key: call.without_stops() if call.chat else call for key, call in calls.items()})
        if again := {key: call.without_stops() for key, call in calls.items() if self._was_cut(call, responses[key])}:
            responses |= self._ask(kind, again)
        seconds = time.monotonic() - began
        answers = {key: self._read(call, responses[key], seconds / len(calls)) for key, call in calls.items()}
        for answer in answers.values():
            answer.cost.record_latency(seconds)
        return answers

    def _was_cut(self, call: Call, response: Any) -> bool:
        """Whether a stop string may have ended the reply within its thinking."""
        if call.chat or not call.stops or not is_only_thinking(response):
            return False
        return self._reply(call, response, 0).finish_reason != "length"

    def _ask(self, kind: str, calls: dict[str, Call]) -> dict[str, Any]:
        if sampled := next((call for call in calls.values() if call.is_sampled or self.may_draw_at_random), None):
            torch.manual_seed(sampled.seed)
        method, task = getattr(self._model, kind), next(iter(calls.values())).origin.task
        quietly = {"disable_tqdm": True} if _takes(method, "disable_tqdm") else {}
        where = f"In {task}, {self.title}" if task else f"On a prompt, {self.title}"
        try:
            responses = list(method(list(map(self._instance, calls.values())), **quietly))
        except Exception as error:
            raise UserError(f"{where} failed ({explain(error)}). Mend that, and {run_again()} to resume.") from error
        if len(responses) != len(calls) or not all(_is_response(kind, response) for response in responses):
            raise UserError(
                f"{where} returned {responses!r:.80} from {kind}. "
                f"Return {_RESPONSES[kind]} for each request, and it was given {len(calls)}."
            )
        return dict(zip(calls, responses, strict=True))

    def _instance(self, call: Call) -> Instance:
        prompt, *rest = call.arguments
        if call.chat:
            prompt = self._model.apply_chat_template(call.chat, call.chat[-1]["role"] != "assistant")
        if call.is_sampled and (self._is_vllm or isinstance(self._model, LocalCompletionsAPI)):
            # With only the class's one seed, a server or a replica would give the same sample again and again.
            rest = [rest[0] | {"seed": (call.seed + int(self.arguments.get("seed", 0))) % 2**31}]
        return Instance(call.kind, {}, (prompt, *rest), 0)

    def _read(self, call: Call, response: Any, seconds: float) -> Answer:
        if call.kind == "generate_until":
            return self._reply(call, up_to_stop(response, call.stops), seconds)
        value, is_greedy = response if call.kind == "loglikelihood" else (response, False)
        if math.isnan(value):
            raise UserError(
                f"In {call.origin.task}, {self.title} gave a likelihood that is NaN. Try another {flag('dtype')}."
            )
        return Answer("exact", Cost(seconds=seconds), loglikelihood=float(value), is_greedy=bool(is_greedy))

    def _reply(self, call: Call, text: str, seconds: float) -> Answer:
        return Answer("given", Cost(seconds=seconds), text=text)
