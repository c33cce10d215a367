"""Problems written for these tests, in the columns and folders of the public data sets."""

import json

from dllm_runner.scoring.protocol import Responses, WrittenReply, scorer_of
from tests.tiny import read_lines

HEADER = 'def double(x):\n    """Twice x."""\n'
RIGHT = "    return 2 * x\n"
RIGHT_ON_BASE = "    return 2 * abs(x)\n"
WRONG = "    return x\n"


def _humaneval(*inputs):
    test = "def check(candidate):\n" + "".join(f"    assert candidate({x}) == {2 * x}\n" for x in inputs)
    problem = {"prompt": HEADER, "canonical_solution": RIGHT, "entry_point": "double", "test": test}
    return [{"task_id": f"HumanEval/{number}", **problem} for number in range(3)]


_ASSERTS = [f"assert double({x}) == {2 * x}" for x in (1, 2, 3)]
_MBPP = {"task_id": 11, "code": HEADER + RIGHT, "test_list": _ASSERTS}
_GAP = {
    "task_id": "SingleLineInfilling/HumanEval/0/L0",
    "suffix": "    return y\n",
    "canonical_solution": "    y = 2 * x\n",
}
SETS = {
    ("openai/openai_humaneval", "default"): _humaneval(1),
    ("evalplus/humanevalplus", "default"): _humaneval(1, -1),
    ("google-research-datasets/mbpp", "full"): [_MBPP | {"text": "Double it.", "test_setup_code": ""}],
    ("evalplus/mbppplus", "default"): [_MBPP | {"prompt": "Double it.", "test": "assert double(-1) == -2"}],
    ("loubnabnl/humaneval_infilling", "HumanEval-SingleLineInfilling"): [_humaneval(1)[0] | _GAP],
    ("cruxeval-org/cruxeval", "default"): [{"code": "def f(x):\n    return 2 * x", "input": "2", "output": "4"}],
    ("EleutherAI/hendrycks_math", "algebra"): [{"problem": "1 + 1?", "solution": r"\boxed{2}"}] * 2,
    ("openai/gsm8k", "main"): [{"question": f"What is {n} + 1?", "answer": f"Add.\n#### {n + 1}"} for n in range(8)],
}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def write_sets(data_dir):
    for (name, config), docs in SETS.items():
        (data_dir / name).mkdir(parents=True)
        write_lines(data_dir / name / "rows.jsonl", docs)
        files = [{"split": split, "path": "rows.jsonl"} for split in ("train", "test")]
        card = json.dumps({"configs": [{"config_name": config, "data_files": files}]})
        (data_dir / name / "README.md").write_text(f"---\n{card}\n---\n")
    return data_dir


def read_run(folder):
    return json.loads((folder / "results.json").read_text()), read_lines(folder / "samples.jsonl")


def scores(results, task):
    return {key: value for key, value in results["results"][task].items() if "," in key and "_stderr" not in key}


def exact_match(task, doc, reply):
    """By the task's own filter, which is named `none`."""
    responses = Responses(0, doc, [[WrittenReply(reply, reply)]])
    return scorer_of(task).pipelines["none"](responses).metrics["exact_match"]
