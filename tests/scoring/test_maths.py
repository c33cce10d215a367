from concurrent.futures import ThreadPoolExecutor

import datasets
import pytest

from dllm_runner.scoring.answer_finding import last_box
from dllm_runner.scoring.maths import final_answer, is_equivalent
from dllm_runner.scoring.reading import without_thinking
from tests.tiny import read_lines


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
        pytest.param("The answer is " + "1 = " * 100 + "2", "2", id="a long chain"),
        pytest.param("So " + "1 = " * 2000 + "2", "2", id="a chain longer than any answer"),
        pytest.param("\\alpha \\cdot " * 200 + "makes 2", "2", id="a long formula"),
        ("I do not know.", ""),
        ("", ""),
    ],
)
def test_the_final_answer_is_read_through_chatter(reply, answer):
    assert final_answer(without_thinking(reply)) == answer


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


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("12 * 30 = 360\n\n**Final Answer:** Mia earns **$360** for her 30 hours.", "360", "30"),
        ("### Final Answer\nIt takes **9** boxes to hold the 54 eggs.", "9", "54"),
        ("So she saves **$48**, and that took 6 weeks.", "48", "6"),
        ("In 3 weeks he earns $60 from 2 jobs.", "60", "2"),
        ("The answer is 4 1/3.", "\\frac{13}{3}", "4"),
        ("#### 5 1/2", "5.5", "5"),
        ("#### 5 and a half", "5.5", "5"),
        ("**Step 3:** She has 18 left.", "18", "3"),
        ("The answer is 18 (9 * 2).", "18", "324"),
        ("\\boxed{\\text{Janet makes \\$18}}", "18", "0"),
        ("\\boxed{42}\nUse \\boxed a lot.", "42", "a"),
        ("\\boxed{(1/2^{69}, 1)}", "(2^{-69}, 1)", "(1/2^{70}, 1)"),
        ("$\\boxed{x+11}$ or $\\boxed{11+x}$", "11+x", "x"),
        ("Each gets 2½ pies.", "2.5", "2"),
        ("\\boxed{-1 1/2}", "-1.5", "-0.5"),
        ("9/20 = 0.45, so $\\boxed{45\\%}$", "45", "4500"),
        ("The answer is 12.5%.", "\\frac{1}{8}", "12"),
        ("\\boxed{0.5\\%}", "0.5\\%", "50\\%"),
        ("The answer is 3 and 11.", "11, 3", "3"),
        ("The answer is 4 or 6.", "4, 6", "4"),
        ("The answer is 4 cats or maybe 6 cats, I think.", "4, 6", "4"),
        ("The answer is $x = 1$ or $x = -2$.", "1, -2", "1"),
        ("So x = 1 or x = -2.", "1, -2", "-2"),
        ("It could be 1, 2 or 3.", "1, 2, 3", "3"),
        ("The roots are $\\boxed{3}$ and $\\boxed{11}$.", "3, 11", "11"),
        ("The answer is 1/2 or 0.5.", "\\frac12", "1"),
        ("The answer is 18 and 3 are left.", "18", "18, 3"),
        ("We get $\\boxed{42}$.\nRemember to use \\boxed for the result.", "42", "f"),
        ("We get \\boxed{42}. Put it in \\boxed{} or \\boxed{your answer}.", "42", "0"),
        ("\\boxed{\\frac{1}{2^{69}}}", "2^{-69}", "\\frac{1}{2^{70}}"),
        ("\\boxed{0.0000002}", "2 \\times 10^{-7}", "10^{-7}"),
        ("\\boxed{0.333333}", "\\frac13", "0.33"),
        ("The answer is 5√2.", "5\\sqrt{2}", "5"),
        ("The area is 9π.", "9\\pi", "9"),
        ("The answer is x² + 1.", "1 + x^2", "1"),
        ("The answer is 3 \N{MULTIPLICATION SIGN} 10⁴.", "30000", "3"),
        ("The answer is 1.5 million.", "1500000", "1.5"),
        ("\\boxed{20 white hats}", "20", "2"),
        ("\\boxed{2:00 pm}", "2", "0"),
        ("<answer>\n1. Add 5.\n2. Double it.\n\\boxed{250}\n</answer>", "250", "1"),
        ("<answer>\n\\boxed{120\n</answer}", "120", "12"),
        ("\\boxed{10}</reasoning><answer>It is 8.</answer>", "8", "10"),
        ("So it is 50.\n</reasoning>\n<answer>\n\\boxed{}\n</answer>", "50", "0"),
        ("If she kept them, the answer would be 9. She sells 2, so the answer is 7.", "7", "9"),
    ],
)
def test_a_reply_has_its_own_value_and_no_other(reply, right, wrong):
    answer = final_answer(reply)
    assert (is_equivalent(answer, right), is_equivalent(answer, wrong)) == (True, False), answer


@pytest.mark.slow
def test_real_replies_to_gsm8k_are_judged_as_they_were_labelled(shared):
    docs = datasets.load_dataset(str(shared / "datasets/openai/gsm8k"), "main", split="test")
    right_answers = [answer.rpartition("####")[2] for answer in docs["answer"]]
    misjudged = [
        line["doc_id"]
        for line in read_lines(shared / "real-replies/gsm8k.jsonl")
        if is_equivalent(final_answer(line["reply"]), right_answers[line["doc_id"]])
        != line.get("read_correct", line["authors_correct"])
    ]
    assert misjudged == [189]  # It has no label of its own, and states the right $34 before an empty box.


def test_equivalence_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(is_equivalent, "0.25", "\\frac14").result()


def test_the_reference_answer_is_its_last_box():
    assert last_box("$\\boxed{1}$, then $\\boxed 2$.") == "2"
    assert last_box("$\\boxed{x+11}$ or $\\boxed{11+x}$.") == "11+x"
