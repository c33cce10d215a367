import ast
import json
import re

import pytest

from dllm_runner.options import SPECS
from dllm_runner.plugin.bundle import PACKAGE
from dllm_runner.plugin.fields import field_titles
from dllm_runner.wording import FORM_FIELDS, flag, option, run_again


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
        (lambda: option("model_type"), "model_type", '"Model type"'),
        (lambda: option("top_k"), "top_k", "top_k"),
        (run_again, "run the same command", "queue the task again"),
    ],
)
def test_a_job_names_fields_where_a_command_names_flags(monkeypatch, words, command_line, app):
    assert words() == command_line
    monkeypatch.setenv(FORM_FIELDS, json.dumps(field_titles()))
    assert words() == app


# No job of Transformer Lab shows a message from these modules, or with these words.
COMMAND_LINE_MODULES = (
    "cli/", "integrations/", "run/generate", "run/score.py", "run/replies_file.py", "run/run_recipe.py",
    "run/sweep_recipe.py",  # It writes a command into a recipe's comment.
    "report/run_sets.py", "tasks/catalog/copying.py", "scoring/code/isolation.py", "options/__init__.py",
)  # fmt: skip
COMMAND_LINE_WORDS = (
    "--curve", "needs a folder for its runs", "holds the checkpoints", "Outside the app", "This runs one replica",
    "--tasks TASK:METRIC",
)  # fmt: skip


def command_line_wording(source):
    """The strings that name an option's flag or a command, other than docstrings and the input of `advice`."""
    nodes = list(ast.walk(ast.parse(source)))
    exempt = [node.value for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)]
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if getattr(call.func, "id", "") == "advice":
            exempt += [part for argument in call.args for part in ast.walk(argument)]
    flags = "|".join(name.replace("_", "-") for name in SPECS)
    pattern = re.compile(rf"--(no-)?({flags})(?![\w-])|`dllm-eval |run the same command|resume the run")
    texts = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in exempt)
    return [text for text in texts if isinstance(text, str) and pattern.search(text)]


def test_a_literal_flag_is_found_outside_advice():
    assert command_line_wording('warn(f"{n} is high. Lower --top-k.")') == [" is high. Lower --top-k."]
    assert not command_line_wording('warn(advice("Lower --top-k.", app="Lower it."))')


@pytest.mark.slow
def test_no_message_that_a_job_can_meet_names_a_flag_or_a_command():
    files = {file.relative_to(PACKAGE).as_posix(): file for file in PACKAGE.rglob("*.py")}
    found = [
        f"{name}: {text}"
        for name, file in files.items()
        if not name.startswith(COMMAND_LINE_MODULES)
        for text in command_line_wording(file.read_text(encoding="utf-8"))
        if not any(words in text for words in COMMAND_LINE_WORDS)
    ]

    assert not found, "Name options with wording.flag, and commands with wording.advice."
