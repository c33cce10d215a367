"""A task with a `metadata.paper_protocol` section, which names the authors' files and how replies are graded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import datasets
import numpy as np
from lm_eval.api.task import ConfigurableTask

from dllm_runner.errors import UserError
from dllm_runner.lm_eval_internals import declare_shares
from dllm_runner.options import Options
from dllm_runner.results.headline import AUTHORS, TOLERANT
from dllm_runner.scoring.protocol import Doc, Responses, Score, Scorer, WrittenReply
from dllm_runner.scoring.sections import read_section
from dllm_runner.tasks.papers import d1, dream, sound
from dllm_runner.tasks.papers.files import read_constant, read_rows

# Returns the answer that a reply states, or empty text if it states none, and that answer's credit from 0 to 1.
PaperReader = Callable[[WrittenReply, Doc], tuple[str, float]]

_AUTHORS, _SOUND = ("exact_match", AUTHORS), ("exact_match", TOLERANT)
# For each value of `scoring`, the readers by (metric, pipeline).
_SCORINGS: dict[str, dict[tuple[str, str], PaperReader]] = {
    "d1_gsm8k": {_AUTHORS: d1.gsm8k, _SOUND: sound.maths},
    "d1_math500": {_AUTHORS: d1.math500, _SOUND: sound.maths},
    "d1_countdown": {_AUTHORS: d1.countdown, _SOUND: sound.countdown_expression},
    "d1_sudoku": {("cell_accuracy", AUTHORS): d1.sudoku, ("solved", TOLERANT): sound.sudoku},
    "dream_countdown": {_AUTHORS: dream.countdown, _SOUND: sound.countdown_steps},
    "dream_sudoku": {("solved", AUTHORS): dream.sudoku},
    "maths": {_SOUND: sound.maths},
}
_KEYS = {
    "scoring": str,
    "data": str,  # A pinned file, in place of `dataset_path`.
    "examples": int,  # How many of its first rows are the split `train`. The others are `test`.
    "instruction": str,  # FILE:VARIABLE, in a pinned Python file. It opens each question.
    "sample": int,  # How many rows are scored. They are drawn as d1 draws them.
}
_SAMPLE_SEED = 42


class PaperTask(ConfigurableTask, Scorer):
    def __init__(self, config: dict[str, Any], paper: dict[str, Any], options: Options) -> None:
        readers = _SCORINGS[paper["scoring"]]
        self._opening = ""
        if paper.get("instruction"):
            file, _, variable = paper["instruction"].partition(":")
            self._opening = read_constant(file, variable, options) + "\n\n"
        if paper.get("data"):
            splits = _splits(read_rows(paper["data"], options), paper.get("examples", 0))
            config = config | {"custom_dataset": lambda **_: splits}
        elif not config.get("dataset_path"):
            raise UserError("The task names no data. Add dataset_path, or metadata.paper_protocol.data.")
        super().__init__(config=config | {"metric_list": []})
        declare_shares(self, [metric for metric, _ in readers])
        self.pipelines = {name: partial(_score, reader, metric) for (metric, name), reader in readers.items()}
        if 0 < (size := paper.get("sample", 0)) < len(self.task_docs):
            drawn = np.random.RandomState(_SAMPLE_SEED).choice(len(self.task_docs), size, replace=False)
            self.scored_rows = sorted(drawn.tolist())

    def doc_to_text(self, doc: Doc, doc_to_text: Any = None) -> str:
        return self._opening + super().doc_to_text(doc, doc_to_text)


def paper_task(config: dict[str, Any], options: Options) -> PaperTask | None:
    paper = read_section(config, "paper_protocol", _KEYS, required="scoring")
    if paper and (scoring := paper["scoring"]) not in _SCORINGS:
        raise UserError(f"metadata.paper_protocol.scoring must be one of {', '.join(_SCORINGS)}, not {scoring!r}.")
    return PaperTask(config, paper, options) if paper else None


def _splits(rows: list[dict[str, str]], examples: int) -> dict[str, datasets.Dataset]:
    return {"train": datasets.Dataset.from_list(rows[:examples]), "test": datasets.Dataset.from_list(rows[examples:])}


def _score(reader: PaperReader, metric: str, responses: Responses) -> Score:
    answer, credit = reader(responses.replies[0], responses.doc)
    return Score(answer, {metric: float(credit)})
