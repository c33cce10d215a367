"""A model behind an OpenAI-compatible server.

lm-eval's clients drop the reason that a reply ended, and return nothing until a whole list is answered.
"""

import os
import queue
import re
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter, Retry

from dllm_runner.answers import Answer, Cost
from dllm_runner.backends.backend import Backend
from dllm_runner.backends.calls import Call, further_arguments
from dllm_runner.engine.runner import Runner, Update
from dllm_runner.errors import Stopped, UserError, did_you_mean, redact
from dllm_runner.log import RunLog
from dllm_runner.models.loading import Loader
from dllm_runner.option_types import Spec
from dllm_runner.options import Options
from dllm_runner.prompts.needs import Profile
from dllm_runner.scoring.documents import PreparedTask
from dllm_runner.secrecy import storable_address
from dllm_runner.thinking import is_only_thinking, up_to_stop

KEY_VARIABLE = "MODEL_API_KEY"
_ARGUMENTS = {
    "model": Spec(section="", kind="text", help="Which of the server's models."),
    "num_concurrent": Spec(section="", kind="integer", help="Requests in flight.", default=32, minimum=1, maximum=4096),
    "max_retries": Spec(section="", kind="integer", help="With pauses that double.", default=5, minimum=0),
    "timeout": Spec(section="", kind="number", help="Seconds for one reply.", default=600, minimum=0.001),
    "extra_body": Spec(section="", kind="pairs", help="Further fields of each request."),
}
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
_MOST_STOPS = 4  # The API's limit. All are applied to the reply.
_POLL_SECONDS = 0.2


class Server(Backend):
    def __init__(self, url: str, options: Options) -> None:
        given = dict(options.backend_args or {})
        for name in given.keys() - _ARGUMENTS.keys():
            raise UserError(
                f"A server has no argument {name!r}.{did_you_mean(name, _ARGUMENTS)} It has {', '.join(_ARGUMENTS)}, "
                f"and its key is read from the environment variable {KEY_VARIABLE}."
            )
        self._settings = {name: spec.parse(name, given.get(name)) for name, spec in _ARGUMENTS.items()}
        address = urlsplit(url)
        self._address = address._replace(path=re.sub(r"(/chat)?/completions$", "", address.path.rstrip("/")))
        self._url = storable_address(self._address.geturl())  # For messages and results.
        self._context: int | None = None  # In tokens, where the server says.
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise UserError(f"{KEY_VARIABLE} holds a space or a character that no key has. Set it again.")
        name = self._settings["model"] or self._only_model()
        super().__init__(name, "server", {name: value for name, value in given.items() if name != "model"})
        self.title = "the server"
        self.honoured.add("enable_thinking")

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"family": "served", "url": self._url}

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | {"url": self._url}

    def profile(self, options: Options) -> Profile:
        return replace(super().profile(options), max_length=self._context)

    def open_runner(self, loader: Loader, log: RunLog) -> Runner:
        return self

    def run(self, groups: Iterable[Any], cancel: threading.Event | None = None) -> Generator[Update, None, None]:
        calls = deque(item for group in groups for item in group.items())
        replies: queue.SimpleQueue[tuple[str, Answer] | Exception] = queue.SimpleQueue()
        waiting, last = len(calls), time.monotonic()

        def work() -> None:
            while True:
                try:
                    key, call = calls.popleft()
                except IndexError:
                    return
                try:
                    replies.put((key, self._complete(call)))
                except Exception as error:  # Raised again below.
                    replies.put(error)
                    return

        # An executor's threads would hold up a stop until the server had replied.
        for _ in range(min(self._settings["num_concurrent"], waiting)):
            threading.Thread(target=work, name="dllm-client", daemon=True).start()
        try:
            while waiting:
                if cancel and cancel.is_set():
                    raise Stopped
                try:
                    reply = replies.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    continue
                if isinstance(reply, Exception):
                    raise reply
                # The time since the last reply, so that concurrent requests add up to the time that they took.
                key, answer = reply
                now = time.monotonic()
                answer.cost.seconds, last, waiting = now - last, now, waiting - 1
                yield Update({key: answer}, {})
        finally:
            calls.clear()

    def _fit(self, call: Call) -> tuple[Call, bool]:
        if call.kind != "generate_until":
            raise UserError(
                "It needs likelihoods, and a server gives only replies. Use a form that generates, such as "
                "mmlu_letter; or for an autoregressive model, --backend local-completions."
            )
        return call, False

    def _warn(self, prepared: PreparedTask) -> Iterator[str]:
        if ignored := further_arguments(prepared.documents[0].instances[0].args[1]):
            yield f"its generation arguments {', '.join(ignored)} are not sent. Put them in extra_body if they apply."
        if prepared.settings["temperature"]:
            yield "a server may ignore the temperature: SGLang decodes LLaDA2 greedily. Check that the samples differ."

    def _only_model(self) -> str:
        listing = self._send("models", None, retries=0)
        try:
            names = [str(model["id"]) for model in listing["data"]]
            self._context = int(listing["data"][0].get("max_model_len") or 0) or None  # vLLM's and SGLang's.
        except (LookupError, TypeError, ValueError):
            names = []
        if len(names) != 1:
            raise UserError(
                f"{self._url} lists {', '.join(names[:10]) or 'no model'}. Name one with --backend-args model=NAME."
            )
        return names[0]

    def _complete(self, call: Call) -> Answer:
        """A server applies stop strings to thinking too, and any chat may begin with some. So we apply them here."""
        answer = self._ask(call.without_stops() if call.chat else call)
        if call.stops and not call.chat and answer.finish_reason == "stop" and is_only_thinking(answer.text or ""):
            answer = self._ask(call.without_stops())
        text = up_to_stop(answer.text or "", call.stops)
        return answer if text == answer.text else replace(answer, text=text, finish_reason="stop")

    def _ask(self, call: Call) -> Answer:
        path = "chat/completions" if call.chat else "completions"
        reply = self._send(path, self._body(call), self._settings["max_retries"], call)
        try:
            choice = reply["choices"][0]
            text = _text_of(choice["message"], call.chat[-1]) if call.chat else "" + choice["text"]
            reason, tokens = choice.get("finish_reason"), (reply.get("usage") or {}).get("completion_tokens") or 0
        except (AttributeError, LookupError, TypeError):
            raise UserError(f"{self._url} sent no reply, but {self._quote(str(reply))}. Check its log.") from None
        if reason in ("abort", "error"):  # As SGLang and vLLM end the requests in flight when they shut down.
            raise UserError(f"The server gave up on document {call.origin.doc_id}. Check its log.")
        return Answer("length" if reason == "length" else "stop", Cost(reply_tokens=tokens), text)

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
        # The rest are not in OpenAI's API, so they are sent only where they are needed.
        if "top_k" in arguments:
            body["top_k"] = arguments["top_k"] or -1
        if call.template_variables:
            body["chat_template_kwargs"] = call.template_variables
        if call.chat and call.chat[-1]["role"] == "assistant":
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        return body | (self._settings["extra_body"] or {})

    def _send(self, path: str, body: dict[str, Any] | None, retries: int, call: Call | None = None) -> Any:
        url = self._address._replace(path=f"{self._address.path}/{path}").geturl()
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        retry = Retry(
            retries, allowed_methods=None, status_forcelist=_WORTH_RETRYING, backoff_factor=1, raise_on_status=False
        )
        with requests.Session() as session:
            session.adapters.update(dict.fromkeys(session.adapters, HTTPAdapter(max_retries=retry)))
            try:
                method = "POST" if body else "GET"
                response = session.request(method, url, json=body, headers=headers, timeout=self._settings["timeout"])
            except requests.RequestException as error:
                raise UserError(
                    f"{self._url} does not answer ({type(error).__name__}). Check the address, and that the server "
                    "is running."
                ) from None
        if response.ok:
            with suppress(ValueError):
                return response.json()
        if response.status_code in (401, 403):
            remedy = f"Put its key in the environment variable {KEY_VARIABLE}."
        elif call and not call.chat and response.status_code in (404, 405):
            remedy = "Check the model's name and the address. If it serves only chats, pass --apply-chat-template."
        elif response.ok or response.status_code in (404, 405):
            remedy = "Check the model's name and the address, which usually ends in /v1."
        else:
            remedy = "Mend that, and resume."
        asked = f" for document {call.origin.doc_id} of {call.origin.task}" if call else ""
        answered = f"{self._url} answered HTTP {response.status_code}{asked}"
        raise UserError(f"{answered}: {self._quote(response.text)}. {remedy}")

    def _quote(self, text: str) -> str:
        """Servers quote a key that they refuse."""
        return repr(redact(text.replace(self._key, "***") if len(self._key) > 4 else text)[:300].strip())


def _text_of(message: dict[str, Any], last_sent: dict[str, str]) -> str:
    """With its thinking, which a server with a reasoning parser moves to another field."""
    content, thinking = message.get("content") or "", message.get("reasoning_content") or message.get("reasoning")
    if isinstance(content, list):  # Mistral's API sends parts, and those of thinking hold parts in turn.
        thinking = thinking or "".join(inner["text"] for part in content for inner in part.get("thinking", ()))
        content = "".join(part.get("text", "") for part in content)
    if last_sent["role"] == "assistant":
        content = content.removeprefix(last_sent["content"])  # llama.cpp repeats the start that it was given.
    if not thinking:
        return "" + content
    return f"<think>{thinking}</think>{content}" if content else f"<think>{thinking}"
