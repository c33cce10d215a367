import re
from pathlib import Path

import pytest

from dllm_runner import UserError
from dllm_runner.integrations.recipe_options import model_options
from dllm_runner.options.recipes.reading import load_recipe


def test_the_user_beats_the_entry_and_prompts_stay_the_frameworks():
    values = {"recipe": "llada-8b-instruct", "recipe_task": "gsm8k_cot", "model": "mine", "block_length": 8}
    general = {"model": "mine", "apply_chat_template": True, "temperature": 0, "cfg_scale": 0}
    entry = {"max_new_tokens": 512, "block_length": 8, "confidence_eos_eot_inf": True}
    assert model_options(values).given() == general | entry


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"recipe": "llada-8b-instruct"}, "It has mmlu_letter"),
        ({"recipe": "llada-8b-instruct", "recipe_task": "gsm8k"}, "Did you mean 'gsm8k_cot'"),
        ({"recipe_task": "gsm8k"}, "Pass recipe too"),
    ],
)
def test_an_entry_has_to_be_named(values, message):
    with pytest.raises(UserError, match=message):
        model_options(values)


def test_the_examples_name_entries_that_the_recipe_has():
    """They run only outside CI, which would let an entry's new name go unseen."""
    text = "".join(path.read_text() for path in (Path(__file__).parents[2] / "examples").glob("*.py"))
    named = {*re.findall(r'\("(\w+)", \w+_datasets\)', text), *re.findall(r'"recipe_task": "(\w+)"', text)}
    assert len(named) == 9
    assert named <= load_recipe("llada-8b-instruct").entries.keys()
