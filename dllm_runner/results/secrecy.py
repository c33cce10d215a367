"""What may be stored of an address or of a backend's arguments.

An API key can go by any name, so only values that are known to be harmless are stored as they are. Any other value is
stored as a digest, which still tells two runs apart. From then on, that value is also hidden in messages.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from functools import cache
from typing import Any
from urllib.parse import parse_qsl, urlsplit, urlunsplit

from dllm_runner.errors import hide, redact

# The arguments whose value is a name, a folder or one of a few words.
_HARMLESS_TEXT = re.compile(
    r"model|pretrained|peft|delta|revision|subfolder|gguf_file|tokenizer(_backend|_mode|_revision)?|backend|device(_map)?"
    r"|(\w+_)?dtype|(max_)?batch_size|quantization|load_format|attn_implementation|truncation_side|think_end_token"
    r"|eos_string|reasoning_effort|bnb_4bit_quant_type|lora_local_path"
)
_SETTINGS_INSIDE = ("extra_body", "chat_template_args", "chat_template_kwargs")
_HARMLESS_IN_PATH = re.compile(r"|v\d{1,2}(alpha|beta)?|api|openai|inference|engines|deployments|chat|completions")
_LARGEST_HARMLESS = 99_999  # A longer number could be a key, unless its name says what it counts.
_A_COUNT = re.compile(r"max_\w+|seed|\w+_(size|len|length)")
_DIGEST = re.compile(r"digest-[0-9a-f]{16}")


def is_address(value: Any) -> bool:
    return isinstance(value, str) and bool(re.match(r"https?://", value, re.IGNORECASE))


def storable_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces possible secrets in a record's addresses and `backend_args`. Applying it again changes nothing."""
    stored = {name: storable_address(value) if is_address(value) else value for name, value in options.items()}
    if isinstance(arguments := options.get("backend_args"), Mapping):
        stored["backend_args"] = storable_arguments(arguments)
    return stored


def storable_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _storable(name, value) for name, value in arguments.items()}


def storable_address(address: str) -> str:
    """Keeps the host, the port and the usual parts of an API's path, and replaces the other parts by digests."""
    try:
        scheme, place, path, query, fragment = urlsplit(address)
    except ValueError:
        return _digest(address)
    user, at, host = place.rpartition("@")
    for secret in (*user.split(":"), *(value for _, value in parse_qsl(query))):
        _hide(secret)
    path = "/".join(part if _HARMLESS_IN_PATH.fullmatch(part) else _digest(part) for part in path.split("/"))
    user, query, fragment = (part and _digest(part) for part in (user, query, fragment))
    return urlunsplit((scheme, f"{user}{at}{host}", path, query, fragment))


def _storable(name: str, value: Any) -> Any:
    if is_address(value):
        return storable_address(value)
    if isinstance(value, Mapping) and name in _SETTINGS_INSIDE:
        return storable_arguments(value)
    if isinstance(value, bool | None):
        return value
    if isinstance(value, int | float) and (abs(value) <= _LARGEST_HARMLESS or _A_COUNT.fullmatch(name)):
        return value
    is_plain_text = (
        isinstance(value, str) and not re.search("://|[?=@]", value) and redact(value, hidden=False) == value
    )
    return value if is_plain_text and _HARMLESS_TEXT.fullmatch(name) else _digest(value)


def _digest(value: Any) -> str:
    if isinstance(value, str) and _DIGEST.fullmatch(value):
        return value
    _hide(value)
    return _slow_hash(json.dumps(value, sort_keys=True))


@cache
def _slow_hash(text: str) -> str:
    """The hash is slow on purpose, so that a weak password is hard to find by guessing."""
    return f"digest-{hashlib.pbkdf2_hmac('sha256', text.encode(), b'dllm-eval', 100_000, 8).hex()}"


def _hide(value: Any) -> None:
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            _hide(item)
    elif not _DIGEST.fullmatch(text := str(value)):
        hide(text)
        hide(text.rpartition(" ")[2])  # As in "Bearer KEY".
