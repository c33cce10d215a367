"""The types that declare an option, and the parsers that turn text from a flag, a form or a program into its value."""

import ast
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Flag, StrEnum, auto
from typing import Any, Literal, NamedTuple

from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.options.user_functions import name_function

Kind = Literal[
    "text", "names", "strings", "integer", "number", "switch", "choice", "amount", "function", "pairs", "token"
]
OFF = "off"  # An option that is set to this is taken neither from the recipe nor from what the model needs.
AS_LOSS = ":loss"  # After the name of a table in `tasks`, this asks for the loss on its answers.
_LIST = re.compile(r"""\[\s*["'\]]""")


class Trait(Flag):
    """A property that an option may have. Code selects options by their traits, and never lists their names."""

    NONE = 0
    COMMON = auto()  # Most runs need the option, so the short help shows it.
    RECIPE = auto()  # It affects scores, so a recipe may set it for the whole run.
    PER_TASK = auto()  # It may differ between the tasks of one run, so a recipe may set it for each.
    PATH = auto()  # It may name a file or a folder, which in a recipe is relative to the recipe.
    MODEL = auto()  # It concerns the model and not the run, so DiffusionLM and the integrations take it.
    ANY_BACKEND = auto()  # Every backend honours it. A backend refuses other MODEL options that it cannot use.
    CHECKPOINT = auto()  # It identifies the weights.
    WEIGHTS = auto()  # It says how weights load, so it does not apply to a live model.
    REPLICA = auto()  # Every replica needs it to load the model.
    FIXED_ON_LOADING = auto()  # It is used while the task or the model loads, and cannot be changed afterwards.
    FAMILY = auto()  # It applies only to the families that give it a default.
    APPROXIMATE = auto()  # Setting it trades the exact result for speed.
    PARALLELISM = auto()  # It decides the tokens per pass, so a sweep draws its curves along it.
    SWEEP = auto()  # A sweep can vary it.
    SWITCHES_OFF = auto()  # `off` disables it, even if the task sets it.
    RESCORING = auto()  # `dllm-eval score` takes it.
    # It gives consent, names an address or handles a folder. `dllm-eval score` never inherits it from the run.
    THIS_CALL = auto()
    NEUTRAL = auto()  # It changes no answer and no score, so it may change when a run is resumed.


class SetBy(StrEnum):
    """Who set an option's value. Each member takes precedence over those after it."""

    USER = "user"
    RECIPE = "recipe"
    EARLIER_RELEASE = "earlier release"  # The defaults that a stored run was made with.
    MODEL = "model"
    TASK = "task"
    DEFAULT = "default"


class Choice(NamedTuple):
    """An option's value, which may be OFF, and who chose it."""

    value: Any
    set_by: SetBy
    reason: str = ""  # Why the value was chosen for the user, as a clause that can follow "since".


@dataclass(frozen=True)
class Tuning:
    """What a model was trained to read."""

    is_chat: bool | None  # False for a model of plain text, and None if unknown.
    reason: str
    system_instruction: str | None = None  # The system message that it was trained with.
    chat_template: str | None = None  # Set when a base model must get the same prompts as its adaptor.
    block_length: int | None = None  # Set when a block-causal base must get the same blocks as its adaptor.
    has_bare_text: bool = False  # Its trainer put no special tokens, such as BOS or [CLS], around plain text.


@dataclass(frozen=True, kw_only=True)
class Spec:
    """Everything that a flag, a form field or a docs page needs to know about one option."""

    kind: Kind
    help: str
    section: str
    default: Any = None
    unset: str = ""  # If the default is None: in words, what happens when the option is left out.
    minimum: float | None = None
    maximum: float | None = None
    choices: tuple[str, ...] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    traits: Trait = Trait.NONE
    title: str = ""  # The label in a form, for an option whose name would read badly there.

    def parse(self, name: str, value: Any) -> Any:
        """The typed value. None, empty text and `off` all give the default."""
        if isinstance(value, str):
            value = self.aliases.get(value.lower(), value)
        if value is None or value == "" or self.is_off(value):
            return self.default
        read, expected = _READERS[self.kind]
        try:
            parsed = read(value)
        except (SyntaxError, TypeError, ValueError):
            raise UserError(f"{name} must be {expected}, not {value!r}.") from None
        if self.kind == "choice":
            return self._check_choice(name, parsed)
        if self.minimum is not None and not self.minimum <= parsed <= (self.maximum or math.inf):
            raise UserError(f"{name} must be {self.range}, not {value!r}.")
        if self.kind == "amount" and isinstance(parsed, float) and parsed > 1:
            raise UserError(f"{name} must be {expected}, not {value!r}.")
        return parsed

    def is_off(self, value: Any) -> bool:
        """Whether the value means `off`, which cancels a recipe's value. YAML reads a bare `off` as False."""
        can_be_unset = self.kind == "choice" or (self.default is None and self.kind != "switch")
        if not can_be_unset or not self.traits & (Trait.RECIPE | Trait.PER_TASK):
            return False
        word = value.lower() if isinstance(value, str) else None
        return value is False or word == OFF or (word == self.unset == "none" and word not in self.choices)

    @property
    def range(self) -> str:
        """The allowed values, in words."""
        if self.choices:
            return f"one of {', '.join(self.choices)}"
        if self.kind == "amount":
            return "above 0"
        if self.minimum is None:
            return ""
        return f"at least {self.minimum:,}" if self.maximum is None else f"from {self.minimum:,} to {self.maximum:,}"

    @property
    def default_in_words(self) -> str:
        if isinstance(self.default, bool):
            return "on" if self.default else "off"
        return str(self.default or self.unset)

    def _check_choice(self, name: str, value: str) -> str:
        choice = value.lower()
        if choice not in self.choices:
            raise UserError(f"{name} must be {self.range}, not {value!r}.{did_you_mean(choice, self.choices)}")
        return choice


def split_pairs(text: str, separator: Literal[",", ";"], *, dotted_names: bool = False) -> Iterator[tuple[str, str]]:
    """The names and values in text such as `count=4 order="left to right"`. Values are as written, with any quotes.

    A value that is quoted, or is a JSON list or object, ends where it closes. Any other ends with its line, or where
    white space or the `separator` stands before the next `name=`. Use ";" where values may hold pairs or lists.
    """
    name = rf"(?:--)?([A-Za-z_][\w{'.' if dotted_names else ''}-]*)[ \t]*="
    after_closed_value = re.compile(rf"[\s,;]*(?:{name}|\Z)")
    following = rf"{name}|\Z" if separator == ";" else name  # A last comma may be a value, as in `delimiter=,`.
    bare_value = re.compile(rf"[^\n]*?(?=(?:[,;]?\s|{separator})[\s{separator}]*(?:{following})|\n|\Z)")
    while text := re.sub(r"\A[\s,;]+", "", text):
        if not (start := re.match(name, text)):
            raise UserError(f"cannot read {text.splitlines()[0]!r} as name=value.")
        text = text[start.end() :]
        end = next((end for end in _closings(text) if after_closed_value.match(text, end)), None)
        end = end or bare_value.match(text).end()  # type: ignore[union-attr]  # It matches any text.
        yield start[1], text[:end].strip()
        text = text[end:]


def _closings(text: str) -> Iterator[int]:
    """Where the quotes or the JSON value that open the text may end."""
    if quoted := re.match(r"""[ \t]*(?:"[^"]*"|'[^']*'|“[^”]*”)""", text):
        yield quoted.end()
    if padding := re.match(r'[ \t]*(?=[\[{"])', text):
        with suppress(ValueError):
            yield json.JSONDecoder().raw_decode(text, padding.end())[1]


def _text(value: Any) -> str:
    return os.fspath(value)  # Takes text and paths, and nothing else.


def _number(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(number := float(value)):
        raise ValueError
    return number


def _integer(value: Any) -> int:
    if not _number(value).is_integer():
        raise ValueError
    return int(float(value))


def _amount(value: Any) -> int | float:
    """`1` is one document, and `1.0` is all of them."""
    number = _number(value)
    is_count = str(value).strip().isdigit() or (number > 1 and number.is_integer())
    return int(number) if is_count else number


def _switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "on", "yes", "1", "false", "off", "no", "0"):
        raise ValueError
    return word in ("true", "on", "yes", "1")


def _strings(value: Any) -> tuple[str, ...]:
    r"""Like `_list`. In a single string, as from a shell or a form, the two characters \n mean a newline."""
    return _list(value.replace("\\n", "\n") if isinstance(value, str) and not _LIST.match(value) else value)


def _list(value: Any) -> tuple[str, ...]:
    """A list, a list written as JSON or Python, or one string."""
    if isinstance(value, str) and _LIST.match(value):
        value = json.loads(value) if value.lstrip("[ ").startswith('"') else ast.literal_eval(value)
    return (_text(value),) if isinstance(value, str | os.PathLike) else tuple(map(_text, value))


def _function(value: Any) -> str:
    return name_function(value) if callable(value) else _text(value)


def _pairs(value: Any) -> dict[str, Any] | None:
    """Accepts a dict, JSON, or text such as `count=4,order=left`. The items of a list are each parsed, and merged."""
    if isinstance(value, list):
        return {name: item for part in value for name, item in (_pairs(part) or {}).items()} or None
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = _literal(value)
    elif isinstance(value, str):
        value = {name: _literal(text) for name, text in split_pairs(value, ",")}
    # The round trip through JSON gives the value that the results and the replicas will see.
    return json.loads(json.dumps(dict(value), allow_nan=False)) or None


def _literal(text: str) -> Any:
    """The text's value as JSON or as a Python literal, or else the text itself."""
    for read in (json.loads, ast.literal_eval):
        with suppress(SyntaxError, ValueError):
            return read(text)
    return text


def _names(value: Any) -> tuple[str, ...]:
    """Like `_list`, but also splits at commas, unless the text is the name of an existing file."""
    items = ([item] if _is_file(item) else item.split(",") for item in _list(value))
    parts = (part for item in items for part in item)
    return tuple(dict.fromkeys(part.strip() for part in parts if part.strip()))


def _is_file(name: str) -> bool:
    # Unlike Path.is_file, isfile accepts a list that is too long to be a file name.
    return os.path.isfile(name.removesuffix(AS_LOSS))  # noqa: PTH113


_READERS: dict[Kind, tuple[Callable[[Any], Any], str]] = {
    "text": (_text, "text or a path"),
    "token": (str, "a token's text or id"),
    "choice": (lambda value: str(value).removeprefix("torch."), "text"),
    "names": (_names, "a list of names, or names separated by commas"),
    "strings": (_strings, "a string or a list of strings"),
    "integer": (_integer, "a whole number"),
    "number": (_number, "a number"),
    "amount": (_amount, "a whole number of documents, or a fraction up to 1.0"),
    "function": (_function, "a name, FILE.py:NAME or a function"),
    "pairs": (_pairs, "name=value pairs or JSON, with finite numbers"),
    "switch": (_switch, "true or false"),
}
