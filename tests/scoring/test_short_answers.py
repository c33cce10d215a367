import pytest

from dllm_runner.scoring.answer_finding import answer_sections
from dllm_runner.scoring.letters import final_letter
from dllm_runner.scoring.short_answers import states_answer


def test_sections_come_best_first():
    reply = "a</reasoning>b<answer>c</answer><answer>  d = '<answer>'"
    assert answer_sections(reply) == ["  d = '<answer>'", "c", reply.partition("</reasoning>")[2], reply]


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("Iron conducts, so the answer is $\\boxed{B}$", "B"),
        ("\\boxed{\\text{(C) Mars}}", "C"),
        ("A. wren", "A"),
        ("B. Vitamin C", "B"),
        ("b)", "B"),
        ("Choices A, B and C are solids. The correct option is D.", "D"),
        ("Choices A, B and C are solids, so D.", "D"),
        ("Option C is correct, unlike D.", "C"),
        ("A) wren is tempting, but B) iron is right.", "B"),
        ("It's C, since DNA and vitamin D matter.", "C"),
        ("It is B, not A.", "B"),
        ("It must be C. A is wrong, and D is not a planet.", "C"),
        ("A. is a star\nB. is a moon\nC. is a planet\nThat leaves C.", "C"),
        ("The answer is A plant that grows, so (D).", "D"),
        ("The answer is A because it floats.", "A"),
        ("The answer is A. Wait, that sinks. The answer is (c).", "C"),
        ("**Answer:** B. Iron conducts better than all of the others, even A.", "B"),
        ("I would choose option D over A.", "D"),
        ("<answer>C</answer>", "C"),
        ("The answer is B.\n\nQuestion: Next?\nAnswer: C", "B"),
        ("The answer is A or B.", "A, B"),
        ("A. wren\nB. iron\nC. Mars", "A, B, C"),
        ("I think that I do not know.", ""),
    ],
)
def test_the_chosen_letter_is_read(reply, letter):
    assert final_letter(reply) == letter


@pytest.mark.parametrize(
    ("accepted", "right", "wrong"),
    [
        (
            ["2"],
            ["The answer is 2.", "**2**", "2.", "1 + 1 = 2", "2.0", " 2\nQ: And 2 + 2?", "There are 2 moons."],
            ["12", "2 or 3", "1, 2", "1 2", "2 3 4", "not 2", "2.5", "-2", "It is 2. Or maybe 3.", "Is it 2?", ""],
        ),
        (
            ["Oslo", "Christiania"],
            [
                "oslo",
                "The capital is **Oslo**.",
                "Oslo is the capital.",
                "Answer: Christiania",
                "\\boxed{\\text{Oslo}}",
            ],
            ["Oslo or Bergen", "Bergen, Oslo", "Oslo, Bergen", "Oslo\nBergen", "It is not Oslo.", "Oslo is not it."],
        ),
        (
            ["Oslo"],
            ["Let me think. It is Oslo, which lies on a fjord.", "Norway is cold. So it is Oslo.", "It's:\n\nOslo"],
            ["It is Bergen, which is far from Oslo.", "It is Bergen or it is Oslo.", "It is Bergen, and it is Oslo."],
        ),
        (["York"], ["It is York."], ["New York", "Yorkshire"]),
        (["St. Louis"], ["The answer is St. Louis. It has an arch."], ["St. Paul"]),
        (["C++"], ["It is written in C++."], ["C", "C#"]),
        (["yes"], ["Yes, it is."], ["Yes or no", "No, yes is wrong."]),
        (["007"], ["It is 007."], ["7"]),
        (["B"], ["B. iron"], ["A or B"]),
    ],
)
def test_a_short_answer_counts_only_when_it_is_the_one_given(accepted, right, wrong):
    assert [reply for reply in (*right, *wrong) if states_answer(reply, accepted)] == right
