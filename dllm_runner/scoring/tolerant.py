"""Scores `exact_match,tolerant`, which accepts the right answer in any wording.

It applies to maths, to choices that are answered by a letter, to BIG-Bench Hard, and to a task whose metadata asks.
"""

import re
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

from lm_eval.api.task import ConfigurableTask, Task

from dllm_runner.errors import UserError
from dllm_runner.lm_eval_internals import compiling_templates_once
from dllm_runner.results.headline import TOLERANT
from dllm_runner.scoring.answer_finding import find_answer, last_box
from dllm_runner.scoring.letters import final_letter
from dllm_runner.scoring.maths import final_answer, is_equivalent, is_maths
from dllm_runner.scoring.protocol import Doc, Pipeline, Responses, Score
from dllm_runner.scoring.sections import fill_in
from dllm_runner.scoring.short_answers import CheckedAnswer, normalised, read_answer

_Check = Callable[[str, Doc], CheckedAnswer]

# The benchmarks whose answers are numbers or formulas, by the name of their data set.
_MATHS_DATA = re.compile(
    r"gsm8k|mgsm|gsm-plus|hendrycks_math|math-500|math-lighteval|\baime|asdiv|hrm8k|putnam", re.IGNORECASE
)
_CHOICE_LETTER = re.compile(r"\s*\(?([A-J])[).]?\s*")
_FIRST_DOCUMENTS = 50  # This many documents are looked at, to tell what kind of answer a task has.
_METRIC = "exact_match"


def tolerant_pipeline(task: Task) -> Pipeline | None:
    """Scores the final answer of a document's first reply. None for a task whose kind of answer we cannot read."""
    if not (read := _reader_of(task)):
        return None

    def score(responses: Responses) -> Score:
        answer, is_right = read(responses.replies[0].conclusion, responses.doc)
        return Score(answer, {_METRIC: float(is_right)})

    return score


def question_of(task: Task, doc: Doc) -> str:
    """The column `question` if there is one, else the prompt, whose fixed wording may be in another language."""
    return str(doc.get("question") or task.doc_to_text(doc))


def _reader_of(task: Task) -> _Check | None:
    matches_text = task.OUTPUT_TYPE == "generate_until" and _METRIC in task.aggregation()
    if (column := (task.config.metadata or {}).get(TOLERANT)) is not None:
        if not (matches_text and isinstance(column, str)):
            raise UserError(f"metadata.{TOLERANT} names the column of answers in a generative task with {_METRIC}.")
        _read_short_answer(task, column, "", task.task_docs[0])  # Refuses a misspelt column before the model loads.
        return partial(_read_short_answer, task, column)
    if not (matches_text and isinstance(task, ConfigurableTask)):
        return None
    docs = list(islice(task.task_docs, _FIRST_DOCUMENTS))
    data = f"{Path(task.config.dataset_path or '').name} {task.config.dataset_name}"
    if Path(task.config.dataset_path or "").name == "bbh" and task.config.num_fewshot:
        return partial(_read_bbh, task)  # Its examples show the model how to state an answer.
    with compiling_templates_once():
        # A task may also have rewritten the documents, and left no answer that we know how to find.
        if _MATHS_DATA.search(data) and all(_right_value(task, doc) for doc in docs):
            return partial(_read_maths, task)
        if not _reads_letters(task) and all(_CHOICE_LETTER.fullmatch(_target(task, doc)) for doc in docs):
            return partial(_read_choice, task)
    return None


def _read_short_answer(task: Task, column: str, reply: str, doc: Doc) -> CheckedAnswer:
    accepted = doc[column] if isinstance(doc.get(column), list) else [fill_in(column, doc)]
    return read_answer(reply, list(map(str, accepted)), question_of(task, doc))


def _read_choice(task: Task, reply: str, doc: Doc) -> CheckedAnswer:
    target = _target(task, doc)
    return read_answer(reply, [letter[1] if (letter := _CHOICE_LETTER.fullmatch(target)) else target])


def _read_bbh(task: Task, reply: str, doc: Doc) -> CheckedAnswer:
    """BIG-Bench Hard has three kinds of answer that other tasks lack. The rest are numbers and single words."""
    target = _target(task, doc)
    if re.fullmatch(r"\([A-R]\)", target):  # It has up to 18 choices.
        letter = final_letter(reply, last="R")
        return CheckedAnswer(letter, letter == target[1])
    if re.fullmatch(r"[])}> ]+", target):  # The brackets that close a Dyck word.
        brackets = _final_brackets(reply)
        return CheckedAnswer(brackets, brackets == target)
    answer, is_right = read_answer(reply, [target])
    return CheckedAnswer(answer, is_right or normalised(answer).replace(",", "") == target)  # A list of sorted words.


def _final_brackets(reply: str) -> str:
    def read(statement: str) -> str:
        found = re.match(r"""[*`"']*([][(){}<>][][(){}<>\s,]*)""", statement)
        return " ".join(re.sub(r"[\s,]", "", found[1])) if found else ""

    return find_answer(reply, read, read)


def _read_maths(task: Task, reply: str, doc: Doc) -> CheckedAnswer:
    answer = final_answer(reply, question_of(task, doc))
    return CheckedAnswer(answer, is_equivalent(answer, _right_value(task, doc)))


def _right_value(task: Task, doc: Doc) -> str:
    """The document's right answer, from the columns of MGSM, GSM8K or MATH, or else from a target that is a value.

    Empty if there is none.
    """
    if doc.get("answer_number") is not None:
        return str(doc["answer_number"])
    solutions = [str(doc.get(column) or "") for column in ("answer", "solution")]
    if marked := next((solution for solution in solutions if "####" in solution), None):
        return marked.rpartition("####")[2].strip()
    target = _target(task, doc).strip()
    return last_box(solutions[1]) or (target if target.isdecimal() or is_maths(target) else "")


def _target(task: Task, doc: Doc) -> str:
    target = task.doc_to_target(doc)
    is_index = task.config.doc_to_choice is not None and isinstance(target, int)
    return str(task.doc_to_choice(doc)[target] if is_index else target)


def _reads_letters(task: Task) -> bool:
    """Whether one of the task's own filters is our letter reader."""
    steps = (step for pipeline in task.config.filter_list or () for step in pipeline["filter"])
    return any(step.get("function") == "final_letter" for step in steps)
