"""The client of an OpenAI-compatible server, for served models and for the judge.

Servers word their errors in many ways, so the cause of a failure is found by trial. A request that is refused as
invalid is sent again with a shorter reply, or without a field. If it still fails, a control request shows whether the
fault lies with that one request or with the whole server.
"""

import json
import random
import re
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from dllm_runner.errors import Stopped, UserError, redact
from dllm_runner.results.answers import FinishReason
from dllm_runner.results.secrecy import storable_address
from dllm_runner.wording import flag

Body = dict[str, Any]
Changes = dict[str, str | None]  # By request field that the server refused: its new name, or None if it is dropped.

# What to try for a field that a server refuses. The changes that alter a reply least come first.
_REMEDIES: Changes = {
    **dict.fromkeys(("seed", "stop", "add_generation_prompt", "continue_final_message")),
    **dict.fromkeys(("top_k", "top_p", "temperature", "chat_template_kwargs")),
    "max_tokens": "max_completion_tokens",
}
_INVALID = (400, 413, 422)
_OF_THE_ACCOUNT = (401, 402, 429)  # The key, the credit or the rate limit. No request would fare better.
_THINKING_PARTS = ("thinking", "reasoning")
_SHORTEST_REPLY = 16  # Tokens. OpenAI's reasoning models refuse a lower limit.
_LONGEST_PAUSE = 120.0  # Seconds.
_jitter = random.Random()  # Keeps concurrent requests from being sent again all at once.


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    key: str = field(default="", repr=False)
    timeout: float = 120.0
    attempts: int = 6
    first_pause: float = 1.0  # Seconds before the second attempt. Each later pause is twice as long.


class Completion(NamedTuple):
    text: str
    thinking: str  # A server with a reasoning parser sends this apart from the text.
    refusal: str  # The model's own words, if it declined to answer.
    finish_reason: FinishReason
    tokens: int
    sent_instead: Mapping[str, Any]  # See `Answer.sent_instead`.


class ServerFailure(Exception):
    """The server gives no replies just now. `status` is None if it sent no HTTP response at all."""

    def __init__(self, problem: str, status: int | None = None, body: str = "", pause: float = 0.0) -> None:
        super().__init__(problem)
        self.status, self.body, self.pause = status, body, pause

    @property
    def may_pass(self) -> bool:
        """Whether the same request is worth sending again. A status of 200 means that its body was unusable."""
        if self.status == 429:
            return "insufficient_quota" not in self.body  # Waiting brings no credit.
        return self.status is None or self.status in (200, 408, 409, 425) or self.status >= 500


class RequestRefused(Exception):
    """The server will not answer this request, though it may well answer others."""


class Client:
    """Threads may share one client. `url_option` and `key_variable` tell the user where to mend a bad value."""

    def __init__(self, endpoint: Endpoint, url_option: str, key_variable: str) -> None:
        import openai  # Slow to import, and most runs need no server.

        if not re.fullmatch(r"[!-~]*", endpoint.key):
            raise UserError(f"{key_variable} holds a space or a character that no key has. Set it again.")
        try:
            address = urlsplit(endpoint.url)
            is_address = address.scheme in ("http", "https") and address.hostname and address.port != 0
        except ValueError:
            is_address = False
        if not (is_address and endpoint.url.isprintable()):
            raise UserError(f"{url_option} is not a web address. It looks like https://api.openai.com/v1.")
        self._address = address._replace(path=re.sub(r"(/chat)?/completions$", "", address.path.rstrip("/")))
        self.url = storable_address(self._address.geturl())  # Without its secrets, for messages and results.
        self._endpoint = endpoint
        self._last_answered: Body | None = None
        # The library's own retries are off, since a stop cannot end their pauses.
        self._openai = openai.OpenAI(base_url=self.url, api_key="unused", max_retries=0, timeout=endpoint.timeout)
        # Its default headers hold whatever the OPENAI_* variables do, which is not meant for this server.
        ours = {"Accept": "application/json", "Content-Type": "application/json", "User-Agent": "dllm-eval"}
        ours |= {"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
        names = (*self._openai.default_headers, "Authorization", *ours)
        self._headers: dict[str, Any] = {name: ours.get(name.title(), openai.omit) for name in names}

    def list_models(self) -> list[dict[str, Any]]:
        text = self._send("models", None)
        try:
            return [dict(model) | {"id": str(model["id"])} for model in json.loads(text)["data"]]
        except (LookupError, TypeError, ValueError):
            raise self._failure("HTTP 200 with no list of models", 200, text) from None

    def complete(self, body: Body, changes: Changes, stop: threading.Event, fixed: Collection[str] = ()) -> Completion:
        """The reply to a request that has either `messages` or a `prompt`.

        `changes` holds what earlier requests of the same kind had to change, and gains what this one has to.
        The `fixed` fields are the user's own, and keep their values. Setting `stop` ends a pause between attempts.
        """
        try:
            return self._negotiate(body, changes, stop, fixed)
        except ServerFailure as failure:
            if self._serves_others(failure, _changed(body, changes), stop):
                raise RequestRefused(str(failure)) from None
            raise

    def without_key(self, text: str) -> str:
        """Servers quote a key that they refuse, whole or with its middle starred out."""
        key = self._endpoint.key
        if len(key) < 8:  # A placeholder such as `none`, which is also a word.
            return text
        return re.sub(rf"{re.escape(key)}|{re.escape(key[:3])}[\w-]*\*{{3,}}[\w-]*", "[key]", text)

    def _negotiate(self, body: Body, changes: Changes, stop: threading.Event, fixed: Collection[str]) -> Completion:
        """Drops or renames one field after another, until the server accepts the request."""
        trial, failures = {name: new for name, new in changes.copy().items() if name in body}, []
        while True:
            try:
                completion = self._fit_length(body, trial, stop, may_shorten="max_tokens" not in fixed)
                break
            except ServerFailure as failure:
                if failure.status not in _INVALID:
                    raise
                failures.append(failure)
                untried = {name: value for name, value in body.items() if name not in trial}
                if not (suspect := self._suspect(failure, untried, fixed)):
                    raise
                trial[suspect] = _REMEDIES.get(suspect)
        for name in (name for name in fixed if name in trial and not trial[name]):
            raise UserError(f"{self.url} refuses the {name} that you set ({failures[-1]}). Change it, or leave it out.")
        changes |= trial
        return completion

    def _suspect(self, failure: ServerFailure, untried: Body, fixed: Collection[str]) -> str | None:
        """The next field to change. A fixed field is tried last, and only to tell the user that it is at fault."""
        fields = [name for name in (*_REMEDIES, *fixed) if name in untried]
        named = [name for name in fields if re.search(rf"\b{re.escape(name)}\b", failure.body, re.IGNORECASE)]
        suspects = [name for name in named if name not in fixed or _REMEDIES.get(name)]
        # A server may not say which field it refuses. Any value that it has not just accepted is then worth a try.
        accepted = self._last_answered or {}
        droppable = (name for name in fields if name not in fixed and not _REMEDIES[name])
        suspects += [name for name in droppable if accepted.get(name) != untried[name]]
        return next(iter([*suspects, *named]), None)

    def _fit_length(self, body: Body, changes: Changes, stop: threading.Event, *, may_shorten: bool) -> Completion:
        """Halves the reply's length limit until the prompt and the reply fit in the server's context."""

        def ask(length: int) -> Completion:
            shortened = length != body.get("max_tokens", 0)
            completion = self._ask(_changed(body | {"max_tokens": length} if shortened else body, changes), stop)
            return completion._replace(sent_instead=changes | ({"max_new_tokens": length} if shortened else {}))

        length, shortest = body.get("max_tokens", 0), None
        while True:
            try:
                return ask(length)
            except ServerFailure as failure:
                if failure.status not in _INVALID or length <= _SHORTEST_REPLY:
                    raise
                shortest = shortest or ask(_SHORTEST_REPLY)  # This raises too, unless the length is the trouble.
                if not may_shorten:
                    raise RequestRefused(f"{failure}. A lower {flag('max_new_tokens')} would fit") from None
            if (length := length // 2) <= _SHORTEST_REPLY:
                return shortest

    def _serves_others(self, failure: ServerFailure, body: Body, stop: threading.Event) -> bool:
        """Sends a control request: the last one that was answered, or else a greeting."""
        if failure.status in _OF_THE_ACCOUNT:
            return False
        if failure.status in _INVALID and not self._last_answered:  # Nothing says that the server is at fault.
            return True
        greeting = {"messages": [{"role": "user", "content": "Hello"}]} if "messages" in body else {"prompt": "Hello"}
        try:
            self._ask(self._last_answered or body | greeting, stop, retry=not failure.may_pass)
        except ServerFailure:
            return False
        return True

    def _ask(self, body: Body, stop: threading.Event, *, retry: bool = True) -> Completion:
        path, attempt, pause = "chat/completions" if "messages" in body else "completions", 0, 0.0
        while not stop.wait(min(pause, _LONGEST_PAUSE)):
            try:
                completion = self._read(self._send(path, body))
            except ServerFailure as failure:
                attempt += 1
                if not (retry and failure.may_pass and attempt < self._endpoint.attempts):
                    raise
                pause = max(failure.pause, self._endpoint.first_pause * 2 ** (attempt - 1 + _jitter.random() / 2))
            else:
                self._last_answered = body
                return completion
        raise Stopped

    def _send(self, path: str, body: Body | None) -> str:
        import openai

        url = self._address._replace(path=f"{self._address.path}/{path}").geturl()
        try:
            if body is None:
                return self._openai.get(url, cast_to=str, options={"headers": self._headers})
            return self._openai.post(url, cast_to=str, body=body, options={"headers": self._headers})
        except openai.APIStatusError as error:
            status, asked = error.status_code, error.response.headers.get("Retry-After", "")
            pause = float(asked) if re.fullmatch(r"\d+(\.\d+)?", asked) else 0.0
            raise self._failure(f"HTTP {status}", status, error.response.text, pause) from None
        except openai.APITimeoutError:
            raise ServerFailure(f"no reply came within {self._endpoint.timeout:g} seconds") from None
        except openai.APIConnectionError as error:  # Its cause's own text may repeat the address.
            raise ServerFailure(f"the connection failed ({type(error.__cause__).__name__})") from None

    def _read(self, response: str) -> Completion:
        try:
            return _completion_in(json.loads(response))
        except (AttributeError, LookupError, TypeError, ValueError):
            raise self._failure("HTTP 200 with no whole reply", 200, response) from None

    def _failure(self, problem: str, status: int, body: str, pause: float = 0.0) -> ServerFailure:
        quoted = redact(self.without_key(body))[:300].strip()
        return ServerFailure(f"{problem}, {quoted!r}", status, body, pause)


def _changed(body: Body, changes: Changes) -> Body:
    return {new: value for name, value in body.items() if (new := changes.get(name, name))}


def _completion_in(response: dict[str, Any]) -> Completion:
    choice = response["choices"][0]
    reason, message = choice.get("finish_reason"), choice.get("message") or {}
    if reason in ("abort", "error"):  # As SGLang and vLLM end the requests in flight when they shut down.
        raise ValueError(reason)
    if not (reason or choice.keys() & {"message", "text"}):
        raise ValueError(choice)
    content = message.get("content") if message else choice.get("text")
    parts = _parts_of(content)
    text = "".join(part["text"] for part in parts if part.get("type", "text") in ("text", "output_text"))
    thoughts = (part.get("thinking") or part.get("text") for part in parts if part.get("type") in _THINKING_PARTS)
    thinking = message.get("reasoning_content") or message.get("reasoning") or [*thoughts]
    thinking = "".join(part["text"] for part in _parts_of(thinking))
    refusal = "".join(part.get("refusal") or "" for part in (message, *parts))

    finish_reason: FinishReason = "length" if reason == "length" else "stop"
    if reason == "content_filter":
        finish_reason = "filtered"
    elif refusal or reason == "refusal":
        finish_reason = "refused"
    elif content is None and not thinking:
        finish_reason = "null"
    tokens = int((response.get("usage") or {}).get("completion_tokens") or 0)
    return Completion(text, thinking, refusal, finish_reason, tokens, {})


def _parts_of(content: Any) -> list[dict[str, Any]]:
    """Content is None, text, a part such as {"type": "text", "text": ...}, or a list of any of these."""
    if isinstance(content, list):
        return [part for item in content for part in _parts_of(item)]
    return [{"text": content}] if isinstance(content, str) else [content] if content else []
