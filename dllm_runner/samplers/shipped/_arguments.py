"""Checks of the shipped samplers' arguments."""

from typing import Any

from dllm_runner.errors import UserError


def check_numbers(least: float, kind: type = float, **arguments: Any) -> None:
    for name, value in arguments.items():
        if type(value) not in (int, kind) or value < least:
            words = "a whole number" if kind is int else "a number"
            raise UserError(f"In sampler_args, {name} must be {words} from {least} up, not {value!r}.")
