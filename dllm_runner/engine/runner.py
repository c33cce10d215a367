"""The interface of whatever answers requests: one engine, several replicas, or a backend."""

import threading
from collections.abc import Generator, Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple, Protocol

from dllm_runner.diffusion.queries import Tokens
from dllm_runner.engine.requests import Request
from dllm_runner.results.answers import Answer

# By key, requests that are likely to share inputs, such as one question's choices. It is empty if none is ready yet.
Group = Mapping[str, Request]


class Update(NamedTuple):
    finished: dict[str, Answer]
    in_flight: dict[str, float]  # How far along each is, from 0 to 1.
    canvases: Mapping[str, Tokens] = MappingProxyType({})  # For each request in flight that is `watched`.


class Runner(Protocol):
    def run(self, groups: Iterable[Group], cancel: threading.Event | None = None) -> Generator[Update, None, None]:
        """Yields an update after every pass. Takes groups only as it has room. Raises Stopped once cancelled."""
