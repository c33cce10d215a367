"""A model behind an OpenAI-compatible server.

lm-eval's own clients do not serve here: they drop the reason that a reply ended, and return nothing until a whole list
of requests is answered.
"""

import os
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from dllm_runner.engine.backends.backend import Backend
from dllm_runner.engine.backends.calls import Call
from dllm_runner.engine.backends.openai_client import Changes, Client, Endpoint, RequestRefused, ServerFailure
from dllm_runner.engine.model import Encoded
from dllm_runner.engine.runner import Runner, Update
from dllm_runner.errors import Stopped, UserError, did_you_mean
from dllm_runner.families.thinking import is_only_thinking, up_to_stop
from dllm_runner.options import Options
from dllm_runner.options.declaring import SetBy, Spec
from dllm_runner.results.answers import Answer, Cost
from dllm_runner.wording import flag

KEY_VARIABLE = "MODEL_API_KEY"
_ARGUMENTS = {
    "model": Spec(section="", kind="text", help="Which of the server's models."),
    "num_concurrent": Spec(section="", kind="integer", help="Requests in flight.", default=32, minimum=1, maximum=4096),
    "max_retries": Spec(section="", kind="integer", help="For one request.", default=5, minimum=0),
    "timeout": Spec(section="", kind="number", help="Seconds for one reply.", default=600, minimum=0.001),
    "extra_body": Spec(section="", kind="pairs", help="Further fields of each request."),
}
# The request field that each option becomes. `until` is missing because we apply stop strings to the reply anyway.
_FIELD_OF = {"max_new_tokens": "max_tokens", "enable_thinking": "chat_template_kwargs"} | {
    name: name for name in ("temperature", "top_p", "top_k", "seed")
}
_MOST_STOPS = 4  # The most stop strings that OpenAI's API takes. We apply all of them to the reply.
_POLL_SECONDS = 0.05


class Server(Backend):
    def __init__(self, url: str, options: Options) -> None:
        given = dict(options.backend_args or {})
        for name in given.keys() - _ARGUMENTS.keys():
            raise UserError(
                f"A server has no argument {name!r}.{did_you_mean(name, _ARGUMENTS)} It has {', '.join(_ARGUMENTS)}, "
                f"and its key is read from the environment variable {KEY_VARIABLE}."
            )
        self._settings = settings = {name: spec.parse(name, given.get(name)) for name, spec in _ARGUMENTS.items()}
        key = os.environ.get(KEY_VARIABLE, "").strip()
        endpoint = Endpoint(url, settings["model"] or "", key, settings["timeout"], settings["max_retries"] + 1)
        self._client = Client(endpoint, "model", KEY_VARIABLE)
        listed = self._find_model(settings["model"])
        given.pop("model", None)
        super().__init__(listed["id"], "server", given, options)
        self.title = "the server"
        self.honoured.add("enable_thinking")
        context = listed.get("max_model_len")  # vLLM and SGLang list it.
        self.max_length = context if isinstance(context, int) and context > 0 else None
        set_by_user = (name for name in _FIELD_OF if options.set_by(name) == SetBy.USER and not options.is_off(name))
        self._fixed = [*map(_FIELD_OF.__getitem__, set_by_user), *(settings["extra_body"] or ())]
        self._changes: dict[str | None, Changes] = defaultdict(dict)  # By task.

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"family": "served", "url": self._client.url}

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | {"url": self._client.url}

    def load(self) -> Runner:
        return self

    def run(self, groups: Iterable[Any], cancel: threading.Event | None = None) -> Generator[Update, None, None]:
        """After an error no more requests are sent, and it is raised once those in flight have their answers."""
        calls = deque(item for group in groups for item in group.items())
        answers: queue.SimpleQueue[tuple[str, Answer]] = queue.SimpleQueue()
        errors: list[Exception] = []
        halt, last = threading.Event(), time.monotonic()

        def work() -> None:
            while not halt.is_set():
                try:
                    key, call = calls.popleft()
                except IndexError:
                    return
                try:
                    sent, answer = time.monotonic(), self._answer(call, halt)
                    answer.cost.record_latency(time.monotonic() - sent)
                    answers.put((key, answer))
                except Exception as error:
                    errors.append(error)
                    halt.set()

        # An executor's threads would hold up a stop until the server had replied.
        count = min(self._settings["num_concurrent"], len(calls))
        threads = [threading.Thread(target=work, name="dllm-client", daemon=True) for _ in range(count)]
        for thread in threads:
            thread.start()
        try:
            while any(thread.is_alive() for thread in threads) or not answers.empty():
                if cancel and cancel.is_set():
                    raise Stopped
                try:
                    key, answer = answers.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    continue
                # Each answer is charged the time since the last, so that concurrent ones add up to the real time.
                now = time.monotonic()
                answer.cost.seconds, last = now - last, now
                yield Update({key: answer}, {})
        finally:
            halt.set()
        if errors:
            raise errors[0]

    def fit(self, call: Call) -> Encoded:
        if call.kind != "generate_until":
            raise UserError(
                "The task needs likelihoods, and a server gives only replies. Use a form that generates, such as "
                f"mmlu_letter; or for an autoregressive model, {flag('backend', 'local-completions')}."
            )
        length = call.arguments[1]["max_gen_toks"]
        if self.max_length and length >= self.max_length and "max_tokens" in self._fixed:
            raise UserError(
                f"A reply of {length:,} tokens leaves no room for a prompt in the server's {self.max_length:,}. "
                f"Lower {flag('max_new_tokens')}, or leave it out."
            )
        return Encoded(call, truncated=False)

    def task_warnings(self, further: Mapping[str, Any], *, is_sampled: bool) -> Iterator[str]:
        if further:
            yield f"its generation arguments {', '.join(further)} are not sent. Put them in extra_body if they apply."
        if is_sampled:
            yield "a server may ignore the temperature: SGLang decodes LLaDA2 greedily. Check that the samples differ."

    def _find_model(self, name: str | None) -> dict[str, Any]:
        """The model's entry in the server's list. A model that the user named need not be listed."""
        try:
            models = self._client.list_models()
        except ServerFailure as failure:
            if not name:
                raise self._explain(failure, None) from None
            models = []
        if name:
            return next((model for model in models if model["id"] == name), {"id": name})
        if len(models) != 1:
            names = ", ".join(model["id"] for model in models[:10]) or "no model"
            raise UserError(f"{self._client.url} lists {names}. Name one with {flag('backend_args', 'model=NAME')}.")
        return models[0]

    def _answer(self, call: Call, halt: threading.Event) -> Answer:
        """A server's stop strings would cut thinking, with which any chat reply may begin. So we apply them here."""
        try:
            answer = self._ask(call.without_stops() if call.chat else call, halt)
            if call.stops and not call.chat and answer.finish_reason == "stop" and is_only_thinking(answer.text or ""):
                answer = self._ask(call.without_stops(), halt)
        except RequestRefused as refusal:
            return Answer("refused", rejection=str(refusal))
        except ServerFailure as failure:
            raise self._explain(failure, call) from None
        text = up_to_stop(answer.text or "", call.stops)
        return answer if text == answer.text else replace(answer, text=text, finish_reason="stop")

    def _ask(self, call: Call, halt: threading.Event) -> Answer:
        reply = self._client.complete(self._body(call), self._changes[call.origin.task], halt, self._fixed)
        text = reply.text
        if call.chat and call.chat[-1]["role"] == "assistant":
            text = text.removeprefix(call.chat[-1]["content"])  # llama.cpp repeats the start that it was given.
        if reply.thinking:
            text = f"<think>{reply.thinking}</think>{text}" if text else f"<think>{reply.thinking}"
        cost = Cost(reply_tokens=reply.tokens)
        return Answer(reply.finish_reason, cost, text, sent_instead=dict(reply.sent_instead) or None)

    def _body(self, call: Call) -> dict[str, Any]:
        prompt, arguments = call.arguments
        body = {"model": self.name, "max_tokens": arguments["max_gen_toks"], "temperature": arguments["temperature"]}
        body |= {"messages": call.chat} if call.chat else {"prompt": prompt}
        if arguments["until"]:
            body["stop"] = arguments["until"][:_MOST_STOPS]
        if call.is_sampled:
            body["seed"] = call.seed
        if "top_p" in arguments:
            body["top_p"] = arguments["top_p"]
        # The fields below are not in OpenAI's API, so they are sent only where they are needed.
        if "top_k" in arguments:
            body["top_k"] = arguments["top_k"] or -1
        if call.template_variables:
            body["chat_template_kwargs"] = call.template_variables
        if call.chat and call.chat[-1]["role"] == "assistant":
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        return body | (self._settings["extra_body"] or {})

    def _explain(self, failure: ServerFailure, call: Call | None) -> UserError:
        if failure.status is None:
            remedy = "Check the address, and that the server is running."
        elif failure.status in (401, 403):
            remedy = f"Put its key in the environment variable {KEY_VARIABLE}."
        elif call and not call.chat and failure.status in (404, 405):
            use_chats = flag("apply_chat_template", True, verb="pass")
            remedy = f"Check the model's name and the address. If it serves only chats, {use_chats}."
        elif failure.status in (404, 405) or not call:
            by_name = flag("backend_args", "model=NAME")
            remedy = f"Check the address, which usually ends in /v1, and name the model with {by_name}."
        else:
            remedy = "Check the server's log and your quota, and then resume."
        asked = f" document {call.origin.doc_id} of {call.origin.task}" if call else ""
        return UserError(f"{self._client.url} does not answer{asked}: {failure}. {remedy}")
