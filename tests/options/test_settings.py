from dataclasses import replace

import pytest

from dllm_runner.options import Options
from dllm_runner.options.declaring import SetBy
from dllm_runner.options.settings import Layer, resolve

LOWER = (SetBy.RECIPE, SetBy.MODEL, SetBy.TASK, SetBy.DEFAULT)


def layers(name):
    return [Layer(set_by, {name: number}, f"of {set_by}") for number, set_by in enumerate(LOWER, start=1)]


@pytest.mark.parametrize("first", range(4))
def test_the_strongest_layer_decides_and_is_remembered(first):
    options = resolve(Options(), *layers("steps")[first:])
    assert options.choices["steps"] == (first + 1, LOWER[first], f"of {LOWER[first]}")
    assert options.steps == first + 1


def test_the_user_beats_every_layer_also_afterwards():
    assert resolve(Options(steps=9), *layers("steps")).choices["steps"][:2] == (9, SetBy.USER)
    resolved = resolve(Options(), *layers("steps"))
    assert replace(resolved, steps=9).set_by("steps") == SetBy.USER
    assert replace(resolved, top_k=9).set_by("steps") == SetBy.RECIPE


def test_off_leaves_an_option_to_the_task():
    options = resolve(Options(max_new_tokens="off"), *layers("max_new_tokens"))
    assert (options.max_new_tokens, options.set_by("max_new_tokens")) == (3, SetBy.TASK)


@pytest.mark.parametrize("by_recipe", [False, True])
def test_off_beats_the_task_too_where_it_means_no_effect(by_recipe):
    off = resolve(Options(), Layer(SetBy.RECIPE, {"top_k": "off"})) if by_recipe else Options(top_k="off")
    options = resolve(off, *layers("top_k")[1:])
    assert (options.top_k, options.explicit()) == (None, {"top_k": "off"})
