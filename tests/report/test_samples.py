import pytest

from dllm_runner.report.samples import right_choices, target_of


def sample(target, taken, acc, choices=(" 2", " 0", " 1"), **more):
    scored = {"extracted": {"none": taken}, "metrics": {"acc,none": acc}}
    return {"target": target, "choices": list(choices), **scored, **more}


@pytest.mark.parametrize(
    ("given", "right"),
    [
        pytest.param(sample(1, 0, 0, keys=[]), [1], id="a number"),
        pytest.param(sample("1", 0, 0, keys=[]), [2], id="a choice's text"),
        pytest.param(sample("1", 0, 0), [1], id="a number as lm-eval logs it"),
        pytest.param(sample([0, 2], 1, 0, keys=[]), [0, 2], id="several"),
        pytest.param(sample("won.", 0, 0, choices=[" won."] * 2, keys=[]), [1], id="contexts differ, and wrong"),
        pytest.param(sample("won.", 0, 1, choices=[" won."] * 2, keys=[]), [0], id="contexts differ, and right"),
        pytest.param(sample(0, 1, 0.4, keys=[]), [], id="a placeholder"),
    ],
)
def test_the_right_choice_is_found_from_any_form_of_target(given, right):
    assert right_choices(given) == right


def test_a_target_is_shown_as_its_choice():
    assert target_of(sample(1, 0, 0, choices=[" red", " blue"])) == "blue"
