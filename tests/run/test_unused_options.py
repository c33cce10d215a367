import re

import pytest

from dllm_runner import evaluate
from tests import tiny


def run(family="llada", task="toy_add", **options):
    """The options that are said to have no effect, and what the model did."""
    results = evaluate(tiny.model(family), tiny.task(task), limit=1, show_progress=False, **options)
    named = [re.search(r"[Ss]etting (.*) has no effect", warning) for warning in results["warnings"]]
    return [match[1] for match in named if match], results


def outcome(folder, family, task, options):
    named, _ = run(family, task, output=folder, **options)
    answers = [line["answer"] for line in tiny.read_lines(folder / "journal.jsonl") if "answer" in line]
    traces = [answer.get("trace") or {} for answer in answers]
    return named, [
        (a.get("loglikelihood"), t.get("tokens"), t.get("steps")) for a, t in zip(answers, traces, strict=True)
    ]


@pytest.mark.parametrize(
    ("family", "task", "others", "name", "value"),
    [
        ("llada", "toy_add", {"block_length": 1}, "steps", 4),
        ("dream", "toy_add", {"block_length": 1}, "cache", "dual"),
        ("llada", "toy_add", {"block_length": 1}, "threshold", 0.5),
        ("llada", "toy_add", {"threshold": 0.9}, "remasking", "entropy"),
        ("llada", "toy_add", {"sampler": "entropy_bounded"}, "threshold", 0.5),
        ("llada", "toy_add", {}, "sub_block_length", 2),
        ("llada", "toy_add", {}, "enable_thinking", True),
        ("sdar", "toy_add", {}, "cache", "prefix"),
        ("llada", "toy_add", {}, "steps", 64),
        ("llada", "toy_add", {}, "block_length", 64),
        ("llada", "toy_add", {"threshold": 0.9}, "steps", 2),
        ("llada", "toy_add", {"factor": 1}, "threshold", 0.1),
        ("llada", "toy_add", {}, "top_p", 0.1),
        ("llada", "toy_add", {"top_k": 1}, "temperature", 5),
        ("llada", "toy_add", {}, "seed", 5),
        ("llada", "toy_add", {}, "mc_num", 2),
        ("llada", "toy_add", {"num_fewshot": 1}, "fewshot_as_multiturn", True),
        ("llada", "toy_colour", {}, "steps", 2),
        ("llada", "toy_colour", {}, "temperature", 1),
    ],
    ids=str,
)
def test_an_option_that_is_said_to_have_no_effect_has_none(tmp_path, family, task, others, name, value):
    others = others | ({"max_new_tokens": 8} if task == "toy_add" else {})
    named, answers = outcome(tmp_path / "with", family, task, others | {name: value})
    assert named == [name]
    assert answers == outcome(tmp_path / "without", family, task, others)[1]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("dream", {"top_p": 0.5, "steps": 16, "max_new_tokens": 8}),  # Its confidences and its time grid use both.
        ("llada", {"temperature": 1, "top_k": 3, "seed": 1, "steps": 4, "block_length": 16, "cache": "dual"}),
        ("llada", {"block_length": 1, "cache": "none", "temperature": 0}),
        ("llada", {"max_new_tokens": 8, "block_length": 2, "steps": 6, "until": "x", "system_instruction": "Add."}),
        ("sdar", {"max_new_tokens": 8, "threshold": 0.9, "steps": 4, "enable_thinking": True, "think_end_token": "x"}),
    ],
    ids=str,
)
def test_options_that_work_together_get_no_warning(family, options):
    assert run(family, **options)[0] == []
