import pytest

from dllm_runner.scoring.reading import conclusion_of, without_thinking


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        ("<think>It's Po.</think>It's the Nile.", "It's the Nile."),
        ("The prompt opened it.\n</think>\n\n Nile", "Nile"),
        ("<think>a</think>b<THINKING>c</THINKING> d", "d"),
        ("<reasoning>Po</reasoning>Nile", "Nile"),
        ("<think>Hmm.</think>\n    return 1", "    return 1"),
        ("<think>The answer is 3, or", ""),
        ("<think>Po <answer>Nile</answer>", "<answer>Nile</answer>"),
        ('    return text.split("</think>")[1]', '    return text.split("</think>")[1]'),
        (" Nile\n", " Nile\n"),
        ("analysisThe answer is 36.assistantfinal42", "42"),
        ("analysisWe need to add 36 and", ""),
        ("analysisData = 3", "analysisData = 3"),
        ("<|channel|>analysis<|message|>64<|end|><|start|>assistant<|channel|>final<|message|>72<|return|>", "72"),
        ("<|channel|>analysis<|message|>64, or", ""),
        ("<|channel>thought\n50<channel|>45", "45"),
        ("[THINK]50[/THINK]45", "45"),
        ("[THINK]50", ""),
        ("<seed:think>50</seed:think>45", "45"),
        ("◁think▷50◁/think▷45", "45"),
    ],
)
def test_thinking_is_dropped(reply, text):
    assert without_thinking(reply) == text


def test_stops_apply_after_a_named_end_of_thinking():
    assert without_thinking("One.\nTwo.[/T]\nNile\nQ: More?", "[/T]", ["\n"]) == "Nile"


@pytest.mark.parametrize(
    ("reason", "prompt", "end_token", "text"),
    [
        ("length", "Q", "[/T]", ""),
        ("given", "Q", "[/T]", ""),
        ("end", "Q", "[/T]", "Nile"),
        ("end", "Q<think>\n", None, ""),
        ("end", "Q<reasoning>", None, "Nile"),
        ("length", "Q<think>\n\n</think>\n\n", None, "Nile"),
    ],
)
def test_thinking_that_the_prompt_opened_has_to_end(reason, prompt, end_token, text):
    assert conclusion_of("Nile", reason, prompt, end_token, ()) == text
