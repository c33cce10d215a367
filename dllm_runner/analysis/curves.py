"""Which of a sweep's settings lie on one curve. Settings may vary unlike options, as different samplers do."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dllm_runner.analysis.scores import grouped
from dllm_runner.option_types import Trait
from dllm_runner.options import names_with

Values = Mapping[str, str]  # A setting: the varied options, as text.

PLAIN = "plain"
_ARGUMENT = "sampler_args"


class Place(NamedTuple):
    curve: str
    position: str  # The values that change along the curve.


def label(values: Values) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items()) or PLAIN


def decodes_plainly(values: Values) -> bool:
    return all(value.lower() in ("off", "none") for name, value in values.items() if _is_of_decoding(name))


def conditions(values: Values) -> set[tuple[str, str]]:
    """What a setting fixes besides its way of decoding, such as the adaptor and the cache."""
    return {(name, value) for name, value in values.items() if not _is_of_decoding(name)}


def varies_decoding(settings: Sequence[Values]) -> bool:
    return any(_is_of_decoding(name) for values in settings for name in values)


def places(settings: Sequence[Values]) -> list[Place]:
    """A curve runs along one sampler's own argument, or else along the options that set the tokens per pass."""
    families = grouped((_family(values), values) for values in settings)
    alike = len({names for names, _ in families}) == 1
    has_axis = any(_is_axis(name) for values in settings for name in values)
    found = []
    for values in settings:
        axis = _axis(families[_family(values)])
        if not has_axis and alike:
            axis = [name for name in values if name not in ("adaptor", "sampler")][:1]
        words = [f"{name}={value}" for name, value in values.items() if name not in axis]
        if not alike and "sampler" not in values:
            words.insert(0, " ".join(axis) or PLAIN)
        found.append(Place(" ".join(words) or "all", " ".join(values[name] for name in axis)))
    return found


def _family(values: Values) -> tuple[frozenset[str], str | None]:
    return frozenset(values), values.get("sampler")


def _axis(family: list[Values]) -> list[str]:
    arguments = [name for name in family[0] if name.startswith(_ARGUMENT)]
    varied = [name for name in arguments if len({values[name] for values in family}) > 1]
    return varied[:1] or [name for name in family[0] if name in names_with(Trait.PARALLELISM)] or arguments[:1]


def _is_axis(name: str) -> bool:
    return name.startswith(_ARGUMENT) or name in names_with(Trait.PARALLELISM)


def _is_of_decoding(name: str) -> bool:
    return name == "sampler" or _is_axis(name)
