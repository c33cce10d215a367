"""The code tasks that the newest models' recipes need."""

import pytest

from tests.options.test_recipe_tasks import first_document

pytestmark = pytest.mark.usefixtures("bubblewrap")


def test_mbpp_sanitized_shows_three_examples_and_grades_a_base_and_a_chat_reply(shared):
    prompt, score = first_document("mbpp_sanitized", shared)
    assert (prompt.count("[DONE]"), prompt.endswith("[BEGIN]\n")) == (3, True)
    assert score(lambda doc: f"{doc['code']}\n[DONE]\nYou are an expert", "pass@1,none") == 1
    assert score(lambda doc: f"Sure.\n```python\n{doc['code']}\n```", "pass@1,sanitized") == 1
    assert score(lambda doc: doc["code"].replace("return ", "return not "), "pass@1,sanitized") == 0


def test_humaneval_plus_chat_runs_the_extended_tests_too(shared):
    _, score = first_document("humaneval_plus_chat", shared)

    def fails_on_long_lists(doc):
        return f"```python\n{doc['prompt']}    assert len(numbers) < 8\n{doc['canonical_solution']}```"

    assert score(lambda doc: f"Sure.\n```python\n{doc['prompt']}{doc['canonical_solution']}```", "pass@1,sanitized")
    assert [score(fails_on_long_lists, f"pass@1{tests},sanitized") for tests in ("_base", "")] == [1, 0]
