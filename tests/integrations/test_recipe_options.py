import pytest

from dllm_runner import UserError
from dllm_runner.integrations.recipe_options import model_options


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
