"""Generates the command line's flags from the options."""

import argparse
import textwrap
from collections.abc import Iterable
from typing import Any, NoReturn

from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.options import SPECS
from dllm_runner.options.declaring import OFF, Spec, Trait
from dllm_runner.report.plain_text import show

_PLACEHOLDERS = {"integer": "N", "number": "X", "amount": "N", "names": "A,B", "pairs": "A=1,B=2"}
_HELP_COLUMN = 28


class Parser(argparse.ArgumentParser):
    """A parser with one-line errors, a suggestion for a mistyped flag, and underscores accepted in place of dashes."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(allow_abbrev=False, **arguments)
        self.passes_words_on = False  # If set, nothing is parsed, and `words` goes to another program.
        self._example = ""
        self._rare: set[str] = set()

    def shorten_help(self, example: str, rare: Iterable[str] = ()) -> None:
        """Makes --help show only an example and the common options, and adds --help-all, which shows every option."""
        self._example = example
        self._rare = {*rare, *(name for name, spec in SPECS.items() if Trait.COMMON not in spec.traits)}
        self.add_argument("--help-all", action=_HelpAll, nargs=0, help="Show every option, with its default.")

    def print_help(self, file: Any = None) -> None:
        show(self._short_help() if self._example else self.format_help().rstrip())

    def _short_help(self) -> str:
        lines = [f"{self.description}\n\n  {self._example}\n"]
        for action in self._actions[1:]:  # The first is --help.
            if action.dest not in self._rare:
                flag = f"  {' '.join([*action.option_strings[:1], str(action.metavar or '')])}".ljust(_HELP_COLUMN)
                first_sentence = str(action.help).replace("%%", "%").split(". ")[0].removesuffix(".")
                lines.append(textwrap.fill(f"{flag}{first_sentence}.", 100, subsequent_indent=" " * _HELP_COLUMN))
        return "\n".join(lines)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def parse(self, words: list[str]) -> argparse.Namespace:
        if self.passes_words_on:
            return argparse.Namespace(words=words)
        words = [self._with_dashes(word) for word in words]
        for flag in (word.partition("=")[0] for word in words if word.startswith("--") and " " not in word):
            if flag not in self._option_string_actions and flag != "--":
                nearest = did_you_mean(flag, self._option_string_actions)
                raise UserError(
                    f"Unknown option {flag}.{nearest} See `{self.prog} --help{'-all' if self._example else ''}`."
                )
        return self.parse_args(words, argparse.Namespace(command_line=[*self.prog.split(), *words]))

    @staticmethod
    def _with_dashes(word: str) -> str:
        flag, equals, value = word.partition("=")
        return flag.replace("_", "-") + equals + value if flag.startswith("--") else word


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        show(parser.format_help().rstrip())
        parser.exit()


def add_options(parser: argparse.ArgumentParser, names: Iterable[str] = SPECS) -> None:
    sections: dict[str, Any] = {}
    for name in names:
        spec = SPECS[name]
        if spec.section not in sections:
            sections[spec.section] = parser.add_argument_group(spec.section)
        details: dict[str, Any]
        if spec.kind == "switch":
            details = {"action": argparse.BooleanOptionalAction}
        else:
            details = {"metavar": "|".join(spec.choices) or _PLACEHOLDERS.get(spec.kind, name.split("_")[-1].upper())}
            details["action"] = "append" if spec.kind in ("names", "strings", "pairs") else "store"
        sections[spec.section].add_argument(flag_of(name), default=argparse.SUPPRESS, help=_help(spec), **details)


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that were typed, by name."""
    given = {name: value for name, value in vars(arguments).items() if name in SPECS}
    return given | {name: _joined(name, words) for name, words in given.items() if isinstance(words, list)}


def _joined(name: str, words: list[str]) -> list[str] | str:
    """The values of a flag that may be repeated. Each occurrence can itself hold several."""
    if SPECS[name].is_off(words[-1]):
        return OFF
    if SPECS[name].kind == "pairs":
        return words
    return [item for word in words for item in SPECS[name].parse(name, word) or ()]


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _help(spec: Spec) -> str:
    return (f"{spec.help} Default: {spec.default_in_words}." if spec.default_in_words else spec.help).replace("%", "%%")
