"""Prepares a task whose answers are known already, from a run or from a file, for a session that decodes nothing."""

import re
from bisect import bisect_left
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from dllm_runner.engine.requests import Likelihood
from dllm_runner.errors import UserError
from dllm_runner.options import Options
from dllm_runner.results.answers import Answer
from dllm_runner.results.journal import Label
from dllm_runner.run.replies_file import read_replies
from dllm_runner.scoring.code.task import CodeTask
from dllm_runner.scoring.documents import Document, PreparedTask
from dllm_runner.scoring.repeats import score_every_sample
from dllm_runner.scoring.scorer import as_json
from dllm_runner.tasks.catalog.selection import SelectedTask
from dllm_runner.tasks.prompts.preparation import add_task_settings, build_documents

Answers = dict[str, Answer]  # By key.

_NOTHING_TO_ASK = Likelihood(spans=(), mc_num=1)
_OTHER_PROMPTS = "The score is for the earlier prompts; run the model to score the present ones."
_MESSAGE = re.compile("\0(\\w+)\0([^\0]*)")  # A chat's message, as `_without_template` writes it.


def from_replies_file(selected: SelectedTask, options: Options, path: Path) -> tuple[PreparedTask, Answers]:
    prepared = _every_document(selected, options, chat=False)
    task, name = prepared.task, prepared.name
    if any(instance.request_type != "generate_until" for instance in prepared.documents[0].instances):
        raise UserError(f"{name} scores likelihoods, not written replies. Name a generative task.")
    docs = {document.doc_id: document.instances[0].doc for document in prepared.documents}
    rows = len(task.task_docs) if prepared.scorer.scored_rows else len(docs)
    replies, prompts = read_replies(path, [docs.get(row, {}) for row in range(rows)])
    warnings = []
    if unscored := sorted(replies.keys() - docs.keys()):
        if docs.keys() - replies.keys():  # The file probably numbers the documents in another way.
            raise UserError(
                f"{name} scores {len(docs)} of its {rows} rows, and {path} answers others, such as {unscored[0]}. "
                f"doc_id is the row in the whole data, and the first scored are {', '.join(map(str, list(docs)[:5]))}."
            )
        warnings.append(f"{len(unscored)} of the file's documents are not among its {len(docs)}, and are left out.")
        replies = {row: replies[row] for row in docs}
        prompts = {row: prompt for row, prompt in prompts.items() if row in docs}
    prepared.scorer.check_scoring()

    if other := sum(str(task.doc_to_text(docs[row])).strip() not in prompt for row, prompt in prompts.items()):
        warnings.append(f"for {other} documents, the prompt in the file does not hold the task's. {_OTHER_PROMPTS}")
    if (absent := prepared.total_documents - len(replies)) > 0:
        warnings.append(f"{absent} of its {prepared.total_documents} documents have no reply, and are left out.")
    prepared.warnings += [f"{name}: {warning}" for warning in warnings]

    given = {
        row: {f"{name}/{row}/{number}": answer for number, answer in enumerate(answers)}
        for row, answers in replies.items()
    }
    return _answered(prepared, given)


def from_samples(
    selected: SelectedTask, options: Options, samples: list[dict[str, Any]], journal: Answers
) -> tuple[PreparedTask, Answers]:
    """`samples` are one task's lines of a run. A run that was scored from a file has no journal."""
    prepared = _every_document(selected, options, chat=bool(options.apply_chat_template))
    if isinstance(prepared.task, CodeTask):  # A judge's verdicts are saved, so it may not be needed.
        prepared.scorer.check_scoring()
    reworded = sum(not (sample.get("truncated") or _has_same_prompt(prepared, sample)) for sample in samples)
    changed = sum(_restore_prompts(prepared, sample) for sample in samples)
    if reworded:
        prepared.warnings.append(
            f"{prepared.name}: the prompts of {reworded} of {len(samples)} documents have changed since the replies "
            f"were made. {_OTHER_PROMPTS}"
        )
    if changed:
        prepared.warnings.append(
            f"{prepared.name}: {changed} documents have changed since the run, but not their questions."
        )
    prepared, answers = _answered(prepared, {sample["doc_id"]: _saved_answers(sample, journal) for sample in samples})
    for document, sample in zip(prepared.documents, samples, strict=True):
        document.truncated, document.scored_tokens = bool(sample.get("truncated")), sample.get("scored_tokens", 0)
    return prepared, answers


def _every_document(selected: SelectedTask, options: Options, *, chat: bool) -> PreparedTask:
    whole = replace(options, limit=None, max_samples=None, apply_chat_template=chat)
    prepared = replace(build_documents(selected, whole, _without_template), options=options, shorten=None)
    add_task_settings(prepared, None)
    return prepared


def _instances(prepared: PreparedTask, row: int) -> list[Any]:
    """lm-eval's requests for a row of the data. There are none for a row that the task does not score."""
    place = bisect_left(prepared.documents, row, key=lambda document: document.doc_id)
    return next((found.instances for found in prepared.documents[place : place + 1] if found.doc_id == row), [])


def _without_template(messages: list[dict[str, str]], **_: Any) -> str:
    """Stands in for the chat template, which belongs to the model and so is not at hand."""
    return "".join(f"\0{message['role']}\0{message['content']}" for message in messages)


def _has_same_prompt(prepared: PreparedTask, sample: dict[str, Any]) -> bool:
    """Whether the task still asks what the saved prompt asked. For a chat, each message must appear in it, in order."""
    if not (instances := _instances(prepared, sample["doc_id"])):
        return False
    now, then = instances[0].args[0], sample["prompt"]
    if not (messages := _MESSAGE.findall(now)):
        return bool(now == then)
    # Where special tokens mark the turns, a question must fill its turn. That also finds words cut from its ends.
    before, after = (r"\|>\w*\s*", r"\s*(?:<|$)") if "<|" in then else ("", "")
    end = 0
    for role, content in messages:
        text = re.escape(content.strip())
        if not (found := re.compile(before + text + after if role == "user" else text).search(then, end)):
            return False
        end = found.end() - 1
    return True


def _restore_prompts(prepared: PreparedTask, sample: dict[str, Any]) -> bool:
    """Gives a document the prompts that the model saw. Returns whether its data has changed since."""
    task, row = prepared.task, sample["doc_id"]
    instances = _instances(prepared, row)
    changed = not instances or as_json(instances[0].doc) != sample["doc"]
    choices = [instance.args[1].strip() for instance in instances if instance.request_type == "loglikelihood"]
    if (
        not instances
        or choices != [choice.strip() for choice in sample.get("choices", [])]
        or (changed and task.doc_to_text(instances[0].doc) != task.doc_to_text(instances[0].doc | sample["doc"]))
    ):
        raise UserError(
            f"Document {row} of {prepared.name} is not the one that the run answered. Restore the task and its "
            "data, or run the model again."
        )
    for number, instance in enumerate(instances):
        prompt = sample["contexts"][number] if "contexts" in sample else sample["prompt"]
        rest = (sample["choices"][number],) if choices else instance.args[1:]
        instance.arguments = (prompt, *rest)
    return changed


def _saved_answers(sample: dict[str, Any], journal: Answers) -> Answers:
    whole = (sample.get("details") or {}).get("whole_programs")
    answers = {}
    for number, (key, reply) in enumerate(zip(sample["keys"], sample["replies"], strict=True)):
        if key in journal:
            answers[key] = journal[key]
        elif isinstance(reply, str):
            is_whole = bool(whole and whole[number])
            answers[key] = Answer(sample["finish_reasons"][number], text=reply, is_whole_program=is_whole)
        else:
            raise UserError(f"The run's journal lacks the likelihoods of {sample['task']}. Restore journal.jsonl.")
    return answers


def _answered(prepared: PreparedTask, by_row: dict[int, Answers]) -> tuple[PreparedTask, Answers]:
    """Keeps only the documents that have answers, each with as many repeats as it has answers."""
    documents = []
    for row, answers in by_row.items():
        instances = [copy(instance) for instance in _instances(prepared, row)]
        repeats = len(answers) // len(instances)
        for instance in instances:
            instance.repeats = repeats
        labels = (Label(key, prepared.name, row, *divmod(number, repeats)) for number, key in enumerate(answers))
        documents.append(Document(prepared.name, row, instances, dict.fromkeys(labels, _NOTHING_TO_ASK)))
    prepared.documents = documents
    counts = [document.instances[0].repeats for document in documents]
    score_every_sample(prepared.task, counts, prepared.options, prepared.warnings.append)
    prepared.warnings += prepared.scorer.scoring_warnings()
    return prepared, {key: answer for answers in by_row.values() for key, answer in answers.items()}
