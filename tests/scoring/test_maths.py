from concurrent.futures import ThreadPoolExecutor

import pytest

from dllm_runner.scoring.maths import final_answer, is_equivalent, last_box


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("9 * 2 = 18\n#### 18\nThat took 3 steps.", "18"),
        ("#### 18\n#### 1", "18"),
        ("#### 1. Eggs\nShe has 9.\n#### 2. Money\nShe makes $18.", "$18"),
        ("The answer is 18. I checked it 2 times. The answer is 1", "18"),
        ("The answer is 17. Wait, I forgot one. The answer is 18.", "18"),
        ("The answer is **$1,250.50** in 3 weeks.", "$1,250.50"),
        ("The answer is 5 + 3 = 8 apples, from 2 trees.", "8"),
        ("The answer is \N{MINUS SIGN}4.", "-4"),
        ("The answer is not 5. It comes to 6.", "6"),
        ("So the answer is 18.\n\nQ: What is 2 + 2?\nA: \\boxed{4}", "18"),
        ("She makes 18 dollars. Question: what of 7 days? It is 126.", "18"),
        ("She makes 18 dollars. Let me know if you need 1 more! Shall I try 20 eggs?", "18"),
        ("She pays $5 and $6, so $11 in all.", "$11"),
        ("Pages 10-12", "12"),
        ("Answer: 16 eggs are laid each day, and 7 go. That leaves 9.", "9"),
        ("**Answer:** 18 dollars\n\nWe used 2 steps.", "18"),
        ("<think>The answer is 3.</think> It is 4.", "4"),
        ("First $\\boxed{2}$, so $\\boxed{\\frac{1}{2}}$. That is 50%. \\boxed{\\frac{1", "\\frac{1}{2}"),
        ("It is $\\boxed{\\{1, 2\\}}$", "\\{1, 2\\}"),
        ("Final Answer: The final answer is $[2,5)$. I hope it is correct. $x=3$", "[2,5)"),
        ("Final Answer: The final answer is $\\boxed{7}$ and 8 is not.", "7"),
        ("The answer is \\(2\\sqrt{3}\\), about 3.46.", "2\\sqrt{3}"),
        ("The answer is 2\\sqrt{3}. Next is 4.", "2\\sqrt{3}"),
        ("The answer is (1, 2).", "(1, 2)"),
        ("The answer is 3/4 of the 8.", "3/4"),
        ("Thus $x = \\frac{3}{4}$.", "\\frac{3}{4}"),
        (" \\frac{1}{2}\nThat took 3 steps.", "\\frac{1}{2}"),
        ("16 - 7\nThat leaves 9.", "9"),
        pytest.param("The answer is " + "1 = " * 2000 + "2", "2", id="a long chain"),
        pytest.param("\\alpha \\cdot " * 200 + "makes 2", "2", id="a long formula"),
        ("I do not know.", ""),
        ("", ""),
    ],
)
def test_the_final_answer_is_read_through_chatter(reply, answer):
    assert final_answer(reply) == answer


@pytest.mark.parametrize(
    ("answer", "right", "same"),
    [
        ("$1,250.00", "1250", True),
        ("0.5", "\\frac{1}{2}", True),
        ("\\sqrt{12}", "2\\sqrt{3}", True),
        ("18 \\text{ dollars}", "18", True),
        ("1", "18", False),
        ("-18", "18", False),
        ("(2,5)", "[2,5)", False),
        ("17, 18", "18", False),
        ("", "", False),
    ],
)
def test_equivalence(answer, right, same):
    assert is_equivalent(answer, right) is same


def test_equivalence_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(is_equivalent, "0.25", "\\frac14").result()


def test_the_reference_answer_is_its_last_box():
    assert last_box("$\\boxed{1}$, then $\\boxed 2$.") == "2"
