import json

import pytest

from dllm_runner.plugin.fields import field_titles
from dllm_runner.wording import FORM_FIELDS, flag, run_again


@pytest.mark.parametrize(
    ("words", "command_line", "app"),
    [
        (lambda: flag("steps"), "--steps", '"Steps"'),
        (lambda: flag("top_k"), "--top-k", "top_k in More options"),
        (lambda: flag("num_fewshot", 0), "--num-fewshot 0", '"Few-shot examples" to 0'),
        (lambda: flag("cache", "none", verb="Pass"), "Pass --cache none", "Set cache=none in More options"),
        (lambda: flag("overwrite", True), "--overwrite", "overwrite=on in More options"),
        (
            lambda: flag("apply_chat_template", False, verb="pass"),
            "pass --no-apply-chat-template",
            'set "Apply chat template" to off',
        ),
        (run_again, "run the same command", "queue the task again"),
    ],
)
def test_a_job_names_fields_where_a_command_names_flags(monkeypatch, words, command_line, app):
    assert words() == command_line
    monkeypatch.setenv(FORM_FIELDS, json.dumps(field_titles()))
    assert words() == app
