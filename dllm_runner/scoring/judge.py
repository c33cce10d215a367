"""Asks a model behind an OpenAI-compatible endpoint for verdicts, and keeps them."""

import hashlib
import json
import os
import re
import threading
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3 import BaseHTTPResponse, Retry

from dllm_runner.errors import Stopped, UserError
from dllm_runner.scoring.reading import without_thinking
from dllm_runner.secrecy import storable_address

KEY_VARIABLE = "JUDGE_API_KEY"
MISSING_VERDICT = "missing"
SAVED_VERDICTS = "judgements.jsonl"
NO_JUDGE = (
    "Its answers are graded by a judge. Pass --judge-url and --judge-model, and put the key, if there is one, in the "
    f"environment variable {KEY_VARIABLE}. An address is never taken from a run folder."
)

_WORTH_RETRYING = {408, 409, 425, 429, *range(500, 600)}
# No later request would fare better: the key, the credit or the model is gone. A 429 has had its retries by then.
_LASTING = re.compile(r"HTTP (?:40[124]|429|403(?!.*(?:moderation|flagged))|400.*(?:quota|credit|billing|API key))")
_MOST_FAILURES_IN_A_ROW = 16
_LONGEST_PAUSE = 120.0
_REMINDER = "Reply with only that last line."


class Judgement(NamedTuple):
    verdict: str | None  # None when the judgement failed.
    explanation: str  # The judge's reply, or why there is none.


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    key: str = field(default="", repr=False)
    timeout: float = 120.0
    attempts: int = 6
    first_pause: float = 1.0


class _NoReply(Exception):
    pass


class _Refusal(Exception):
    """The judge's own words for why it will not answer."""


class Judge:
    """Threads may share one. With `saved`, no question is paid for twice, even across runs."""

    def __init__(self, endpoint: Endpoint, saved: Path | None = None) -> None:
        address = urlsplit(endpoint.url)
        if endpoint.url and (address.scheme not in ("http", "https") or not address.hostname):
            raise UserError("judge_url is not a web address. It looks like https://api.openai.com/v1.")
        storable_address(endpoint.url)  # From here on, messages hide whatever in it may be a key.
        if not re.fullmatch(r"[!-~]*", endpoint.key):
            raise UserError(f"{KEY_VARIABLE} holds a space or a character that no key has. Set it again.")
        path = address.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._url = address._replace(path=path).geturl()
        self._endpoint, self._saved = endpoint, saved
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._failure: str | None = None
        self._failures_in_a_row = 0
        self._temperature = {"temperature": 0}

    def check(self) -> None:
        """Refuses an endpoint that does not answer, before any GPU time depends on it."""
        try:
            self._complete([{"role": "user", "content": "Reply with the word OK."}], attempts=3)
        except _Refusal:  # It is an answer.
            return
        except _NoReply as error:
            raise UserError(
                f"The judge does not answer: {error}. Check judge_url, judge_model and the key in the "
                f"environment variable {KEY_VARIABLE}."
            ) from None

    def stop(self) -> None:
        """Ends the pauses of threads that are waiting to try again."""
        self._stopped.set()

    def judge(self, rubric: str, verdicts: Collection[str]) -> Judgement:
        """One of `verdicts`, for a rubric that already holds the answer to judge."""
        question = (
            f"{rubric.rstrip()}\n\nGive your reasons briefly. Then end with a line of the form "
            f'"Verdict: X", where X is one of: {", ".join(verdicts)}.'
        )
        key = hashlib.sha256(json.dumps([self._endpoint.model, question]).encode()).hexdigest()
        with self._lock:
            known = self._known
        if key not in known:
            judgement = self._ask(question, verdicts)
            with self._lock:
                # A failure holds for this run, and the next one asks again.
                if known.setdefault(key, judgement) is judgement and judgement.verdict is not None and self._saved:
                    with self._saved.open("a") as file:
                        print(json.dumps({"key": key, "model": self._endpoint.model, **judgement._asdict()}), file=file)
        return known[key]

    @cached_property
    def _known(self) -> dict[str, Judgement]:
        """Read at the first question, since `overwrite` deletes the file after the tasks are built."""
        if not (self._saved and self._saved.is_file()):
            return {}
        text = self._saved.read_bytes()
        os.truncate(self._saved, text.rfind(b"\n") + 1)  # A killed run may have left half a line.
        known = {}
        for line in text.splitlines():
            with suppress(ValueError):  # That question is asked again.
                record = json.loads(line)
                known[record["key"]] = Judgement(record["verdict"], record["explanation"])
        return known

    def _ask(self, question: str, verdicts: Collection[str]) -> Judgement:
        messages = [{"role": "user", "content": question}]
        try:
            reply = self._complete(messages, self._endpoint.attempts)
            if (verdict := read_verdict(reply, verdicts)) is not None:
                return Judgement(verdict, reply)
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": _REMINDER}]
            second_reply = self._complete(messages, self._endpoint.attempts)
        except _Refusal as refusal:
            return Judgement(None, f"The judge refused: {refusal}")
        except _NoReply as error:
            self._failures_in_a_row += 1
            if _LASTING.match(str(error)) or self._failures_in_a_row >= _MOST_FAILURES_IN_A_ROW:
                self._give_up(str(error))
            return Judgement(None, f"The judge did not answer: {error}.")
        verdict = read_verdict(second_reply, verdicts)
        replies = f"{reply}\n\n{second_reply}"
        return Judgement(verdict, replies if verdict else f"The judge gave no readable verdict: {replies}")

    def _give_up(self, problem: str) -> NoReturn:
        """The mean of the few replies that were judged until now would pass for the task's score."""
        self._failure = self._failure or (
            f"The judge stopped answering: {problem}. Check its server, its quota and the key in {KEY_VARIABLE}, and "
            "resume the run. It asks only for the missing verdicts."
        )
        self._stopped.set()
        raise UserError(self._failure)

    def _complete(self, messages: list[dict[str, str]], attempts: int) -> str:
        if not self._endpoint.url:
            raise UserError(NO_JUDGE)
        for _ in range(2):  # Once more after trouble that only the body shows.
            response = self._post(messages, attempts)
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                text, refusal = _text_and_refusal(response.json()["choices"][0])
                self._failures_in_a_row = 0
                if refusal:
                    raise _Refusal(self._without_key(refusal))
                return self._without_key(text)
            if response.status_code == 400 and "temperature" in response.text:
                self._temperature = {}  # Reasoning models refuse any but their own.
            elif not response.ok:
                break
        raise self._no_reply(response.status_code, response.text)

    def _no_reply(self, status: int, body: str) -> _NoReply:
        return _NoReply(f"HTTP {status}, {self._without_key(body)[:300].strip()!r}")

    def _post(self, messages: list[dict[str, str]], attempts: int) -> requests.Response:
        endpoint, pause, no_reply = self._endpoint, self._pause, self._no_reply

        class StoppableRetry(Retry):
            def increment(self, *args: Any, **kwargs: Any) -> Self:
                if (response := kwargs.get("response")) and response.status == 429:
                    body = response.read(decode_content=True).decode(errors="replace")
                    if "insufficient_quota" in body or not self.total:  # Waiting brings no credit.
                        raise no_reply(response.status, body)
                return super().increment(*args, **kwargs)

            def sleep(self, response: BaseHTTPResponse | None = None) -> None:
                header = response.headers.get("Retry-After", "0") if response else "0"
                asked = self.parse_retry_after(header.partition(".")[0])  # Some servers send a fraction.
                pause(min(max(asked, self.get_backoff_time()), _LONGEST_PAUSE))

        retry = StoppableRetry(
            attempts - 1,
            allowed_methods=None,
            status_forcelist=_WORTH_RETRYING,
            backoff_factor=endpoint.first_pause,
            backoff_jitter=endpoint.first_pause,
            raise_on_status=False,
        )
        body = {"model": endpoint.model, "messages": messages, **self._temperature}
        headers = {"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
        pause(0)
        with requests.Session() as session:
            session.adapters.update(dict.fromkeys(session.adapters, HTTPAdapter(max_retries=retry)))
            try:
                return session.post(self._url, json=body, headers=headers, timeout=endpoint.timeout)
            except requests.RequestException as error:  # Its own text would repeat the address.
                raise _NoReply(f"the connection failed or timed out ({type(error).__name__})") from None

    def _pause(self, seconds: float) -> None:
        if self._stopped.wait(seconds):
            raise UserError(self._failure) if self._failure else Stopped

    def _without_key(self, text: str) -> str:
        """Servers quote a key that they refuse, whole or with its middle starred out."""
        key = self._endpoint.key
        if len(key) < 8:  # A placeholder such as `none`, which is also a word.
            return text
        return re.sub(rf"{re.escape(key)}|{re.escape(key[:3])}[\w-]*\*{{3,}}[\w-]*", "[key]", text)


def _text_and_refusal(choice: dict[str, Any]) -> tuple[str, str]:
    """Content is text, or a list of parts, some of which may be thinking."""
    message = choice["message"]
    content = message.get("content") or ""
    items = content if isinstance(content, list) else [content]
    parts = [{"text": item} if isinstance(item, str) else item for item in items]
    text = "".join(part["text"] for part in parts if part.get("type", "text") in ("text", "output_text"))
    refusal = "".join(part.get("refusal") or "" for part in (message, *parts))
    return text, refusal or ("its content filter" if choice.get("finish_reason") == "content_filter" else "")


def read_verdict(reply: str, verdicts: Collection[str]) -> str | None:
    """The verdict after the last `Verdict:`, or the reply itself when it is only a verdict. Never a guess."""
    *before, last = re.split(r"verdict[\"'*\s]*:", without_thinking(reply), flags=re.IGNORECASE)
    stated = last.strip(" \n\r*`\"'").split("\n")[0] if before else last
    word = stated.strip(" \n\r\t*`\"'.![]{}").casefold()
    return next((verdict for verdict in verdicts if verdict.casefold() == word), None)
