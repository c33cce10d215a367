"""Asks a model behind an OpenAI-compatible endpoint for verdicts, and saves them."""

import hashlib
import json
import os
import re
import threading
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from dllm_runner.engine.backends.openai_client import (
    Changes,
    Client,
    Completion,
    Endpoint,
    RequestRefused,
    ServerFailure,
)
from dllm_runner.errors import Stopped, UserError
from dllm_runner.scoring.reading import without_thinking
from dllm_runner.wording import flag, run_again

KEY_VARIABLE = "JUDGE_API_KEY"
MISSING_VERDICT = "missing"
_REMINDER = "Reply with only that last line."


class Judgement(NamedTuple):
    verdict: str | None  # None when the judgement failed.
    explanation: str  # The judge's reply, or why there is none.


class Judge:
    """Threads may share one judge. With the file `saved`, no question is paid for twice, even across runs."""

    def __init__(self, endpoint: Endpoint, saved: Path | None = None) -> None:
        self._client = Client(endpoint, "judge_url", KEY_VARIABLE) if endpoint.url else None
        self._model, self._saved = endpoint.model, saved
        self._changes: Changes = {}
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._failure: str | None = None

    def check(self) -> None:
        """Refuses an endpoint that does not answer, before any GPU time depends on it."""
        try:
            self._complete([{"role": "user", "content": "Reply with the word OK."}])
        except (RequestRefused, ServerFailure) as error:
            raise UserError(
                f"The judge does not answer: {error}. Check judge_url, judge_model and the key in the "
                f"environment variable {KEY_VARIABLE}."
            ) from None

    def stop(self) -> None:
        """Makes the threads that are waiting to send a request again give up."""
        self._stopped.set()

    def judge(self, rubric: str, verdicts: Collection[str]) -> Judgement:
        """Asks for one of `verdicts`. The rubric already holds the answer to judge."""
        question = (
            f"{rubric.rstrip()}\n\nGive your reasons briefly. Then end with a line of the form "
            f'"Verdict: X", where X is one of: {", ".join(verdicts)}.'
        )
        key = hashlib.sha256(json.dumps([self._model, question]).encode()).hexdigest()
        with self._lock:
            known = self._known
        if key not in known:
            judgement = self._ask(question, verdicts)
            with self._lock:
                # A failed judgement is kept only in memory, so the next run asks again.
                if known.setdefault(key, judgement) is judgement and judgement.verdict is not None and self._saved:
                    with self._saved.open("a") as file:
                        print(json.dumps({"key": key, "model": self._model, **judgement._asdict()}), file=file)
        return known[key]

    @cached_property
    def _known(self) -> dict[str, Judgement]:
        """The saved verdicts. They are read late, since `overwrite` deletes the file after the tasks are built."""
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
        try:
            return self._converse(question, verdicts)
        except RequestRefused as refusal:
            return Judgement(None, f"The judge did not answer: {refusal}.")
        except ServerFailure as failure:
            # Fail the task. Otherwise the mean of the few replies judged so far would be reported as its score.
            self._failure = self._failure or (
                f"The judge stopped answering: {failure}. Check its server, its quota and the key in {KEY_VARIABLE}, "
                f"and {run_again()}. Only the missing verdicts are asked for."
            )
            self._stopped.set()
            raise UserError(self._failure) from None
        except Stopped:
            if self._failure:
                raise UserError(self._failure) from None
            raise

    def _converse(self, question: str, verdicts: Collection[str]) -> Judgement:
        """Reminds the judge once, if its first reply has no verdict."""
        messages, replies = [{"role": "user", "content": question}], []
        for _ in range(2):
            reply = self._complete(messages)
            if reply.finish_reason in ("filtered", "refused"):
                return Judgement(None, f"The judge refused: {reply.refusal or 'its content filter'}")
            replies.append(reply.text)
            if (verdict := read_verdict(reply.text, verdicts)) is not None:
                return Judgement(verdict, "\n\n".join(replies))
            messages = [*messages, {"role": "assistant", "content": reply.text}, {"role": "user", "content": _REMINDER}]
        return Judgement(None, "The judge gave no readable verdict: " + "\n\n".join(replies))

    def _complete(self, messages: list[dict[str, str]]) -> Completion:
        if not (client := self._client):
            raise no_judge_error()
        body = {"model": self._model, "messages": messages, "temperature": 0}
        reply = client.complete(body, self._changes, self._stopped)
        return reply._replace(text=client.without_key(reply.text), refusal=client.without_key(reply.refusal))


def no_judge_error() -> UserError:
    return UserError(
        f"A judge grades this task. {flag('judge_url', verb='Pass')} and {flag('judge_model')}, and put the key, if "
        f"there is one, in the environment variable {KEY_VARIABLE}. An address is never taken from a run folder."
    )


def read_verdict(reply: str, verdicts: Collection[str]) -> str | None:
    """The verdict after the last `Verdict:`, or the reply itself when it is only a verdict. Never a guess."""
    *before, last = re.split(r"verdict[\"'*\s]*:", without_thinking(reply), flags=re.IGNORECASE)
    stated = last.strip(" \n\r*`\"'").split("\n")[0] if before else last
    word = stated.strip(" \n\r\t*`\"'.![]{}").casefold()
    return next((verdict for verdict in verdicts if verdict.casefold() == word), None)
