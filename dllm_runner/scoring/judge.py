"""Asks a model behind an OpenAI-compatible endpoint for verdicts, and keeps them."""

import email.utils
import hashlib
import json
import random
import re
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import requests

from dllm_runner.errors import Stopped, UserError

KEY_VARIABLE = "JUDGE_API_KEY"
MISSING_VERDICT = "missing"
SAVED_VERDICTS = "judgements.jsonl"

_WORTH_RETRYING = {408, 409, 425, 429}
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


class Judge:
    """Threads may share one. With `saved`, no question is paid for twice, even across runs."""

    def __init__(self, endpoint: Endpoint, saved: Path | None = None) -> None:
        address = urlsplit(endpoint.url)
        if address.scheme not in ("http", "https") or not address.hostname:
            raise UserError("judge_url is not a web address. It looks like https://api.openai.com/v1.")
        if address.password or re.search(r"key|token|secret", address.query, re.IGNORECASE):
            raise UserError(f"judge_url is saved with the results, so it must hold no key. Use {KEY_VARIABLE}.")
        if not re.fullmatch(r"[!-~]*", endpoint.key):
            raise UserError(f"{KEY_VARIABLE} holds a space or a character that no key has. Set it again.")
        path = address.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._url = address._replace(path=path).geturl()
        self._endpoint = endpoint
        self._saved = saved
        self._known: dict[str, Judgement] | None = None
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._quiet_until = 0.0
        self._takes_temperature = True

    def check(self) -> None:
        """Refuses an endpoint that does not answer, before any GPU time depends on it."""
        try:
            self._complete([{"role": "user", "content": "Reply with the word OK."}], attempts=3)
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
            if self._known is None:
                self._known = _read_saved(self._saved)
            known = self._known
        if key not in known:
            judgement = self._ask(question, verdicts)
            with self._lock:
                # A failure holds for this run, and the next one asks again.
                if known.setdefault(key, judgement) is judgement and judgement.verdict is not None and self._saved:
                    _append(self._saved, {"key": key, "model": self._endpoint.model, **judgement._asdict()})
        return known[key]

    def _ask(self, question: str, verdicts: Collection[str]) -> Judgement:
        messages = [{"role": "user", "content": question}]
        try:
            reply = self._complete(messages, self._endpoint.attempts)
            if (verdict := read_verdict(reply, verdicts)) is not None:
                return Judgement(verdict, reply)
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": _REMINDER}]
            second_reply = self._complete(messages, self._endpoint.attempts)
        except _NoReply as error:
            return Judgement(None, f"The judge did not answer: {error}.")
        verdict = read_verdict(second_reply, verdicts)
        replies = f"{reply}\n\n{second_reply}"
        return Judgement(verdict, replies if verdict else f"The judge gave no readable verdict: {replies}")

    def _complete(self, messages: list[dict[str, str]], attempts: int) -> str:
        for attempt in range(attempts):
            self._pause(self._quiet_until - time.monotonic())
            pause = self._endpoint.first_pause * 2**attempt * random.SystemRandom().uniform(0.5, 1)
            try:
                response = self._post(messages)
            except requests.Timeout:
                problem = f"no reply in {self._endpoint.timeout:g} seconds"
            except requests.RequestException as error:  # Its own text would repeat the address.
                problem = f"the connection failed ({type(error).__name__})"
            else:
                if response.ok and (content := _content_of(response)) is not None:
                    return self._without_key(content)
                problem = f"HTTP {response.status_code}, {self._without_key(response.text)[:300].strip()!r}"
                if 400 <= response.status_code < 500 and response.status_code not in _WORTH_RETRYING:
                    break
                if response.status_code == 429 or "Retry-After" in response.headers:  # All threads wait.
                    pause = min(max(pause, _retry_after(response)), _LONGEST_PAUSE)
                    self._quiet_until = max(self._quiet_until, time.monotonic() + pause)
            if attempt + 1 < attempts:
                self._pause(pause)
        raise _NoReply(problem)

    def _pause(self, seconds: float) -> None:
        if self._stopped.wait(max(0.0, seconds)):
            raise Stopped

    def _post(self, messages: list[dict[str, str]]) -> requests.Response:
        endpoint = self._endpoint
        temperature = {"temperature": 0} if self._takes_temperature else {}
        response = requests.post(
            self._url,
            json={"model": endpoint.model, "messages": messages, **temperature},
            headers={"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {},
            timeout=endpoint.timeout,
        )
        if temperature and response.status_code == 400 and "temperature" in response.text:
            self._takes_temperature = False  # Reasoning models refuse any but their own.
            return self._post(messages)
        return response

    def _without_key(self, text: str) -> str:
        """Servers quote a key that they refuse, whole or with its middle starred out."""
        key = self._endpoint.key
        if len(key) < 8:  # A placeholder such as `none`, which is also a word.
            return text
        return re.sub(rf"{re.escape(key)}|{re.escape(key[:3])}[\w-]*\*{{3,}}[\w-]*", "[key]", text)


def read_verdict(reply: str, verdicts: Collection[str]) -> str | None:
    """The verdict after the last `Verdict:`, or the reply itself when it is only a verdict. Never a guess."""
    *before, last = re.split(r"verdict[\"'*\s]*:", reply.rpartition("</think>")[2], flags=re.IGNORECASE)
    stated = last.strip(" \n\r*`\"'").split("\n")[0] if before else last
    word = stated.strip(" \n\r\t*`\"'.![]{}").casefold()
    return next((verdict for verdict in verdicts if verdict.casefold() == word), None)


def _read_saved(path: Path | None) -> dict[str, Judgement]:
    known = {}
    for line in path.read_bytes().splitlines() if path and path.is_file() else []:
        try:
            record = json.loads(line)
        except ValueError:  # Torn when a run was killed. That question is asked again.
            continue
        known[record["key"]] = Judgement(record["verdict"], record["explanation"])
    return known


def _append(path: Path, record: dict[str, str | None]) -> None:
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        after_torn_line = b"" if file.read() in (b"", b"\n") else b"\n"
        file.write(after_torn_line + json.dumps(record).encode() + b"\n")


def _content_of(response: requests.Response) -> str | None:
    try:
        content = response.json()["choices"][0]["message"]["content"]
    except (ValueError, LookupError, TypeError):
        return None
    return content if isinstance(content, str) else ""  # A refusal has none.


def _retry_after(response: requests.Response) -> float:
    """The header holds seconds or a date."""
    header = response.headers.get("Retry-After", "")
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return float(header)
    date = email.utils.parsedate_tz(header)
    return email.utils.mktime_tz(date) - time.time() if date else 0.0
