"""A task whose open answers are graded by another model, with a rubric from the task's file."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lm_eval.api.metrics import mean
from lm_eval.api.task import ConfigurableTask

from dllm_runner.engine.backends.openai_client import Endpoint
from dllm_runner.errors import UserError
from dllm_runner.options import Options
from dllm_runner.results.folder import SAVED_VERDICTS
from dllm_runner.scoring.judge import KEY_VARIABLE, MISSING_VERDICT, Judge, no_judge_error
from dllm_runner.scoring.protocol import Responses, Score, Scorer
from dllm_runner.scoring.sections import fill_in, read_section

_SCORE, _MISSING = "judge_score", "judge_missing"
_DEFAULT_VERDICTS = {"correct": 1, "incorrect": 0}
_PROBE = "\0reply\0"


def judged_task(config: dict[str, Any], options: Options) -> "JudgedTask | None":
    section = read_section(config, "judge", {"rubric": str, "verdicts": dict}, required="rubric")
    return JudgedTask(config, section, options) if section else None


class JudgedTask(ConfigurableTask, Scorer):
    scoring_threads = 8
    optional_values = ((_SCORE, "none"),)  # A document whose judgement failed has no score.

    def __init__(self, config: dict[str, Any], section: dict[str, Any], options: Options) -> None:
        if not options.judge_model:  # Without an address, a run's saved verdicts may still be enough.
            raise no_judge_error()
        if config.get("filter_list") or config.get("metric_list") or config.get("process_results"):
            raise UserError(
                "The judge reads the whole reply and gives the score. Remove the task's filters and metrics."
            )
        self._rubric, self._scores = section["rubric"], _checked_scores(section.get("verdicts", _DEFAULT_VERDICTS))
        endpoint = Endpoint(options.judge_url or "", options.judge_model, os.environ.get(KEY_VARIABLE, "").strip())
        self._judge = Judge(endpoint, Path(options.output).expanduser() / SAVED_VERDICTS if options.output else None)
        self.scoring_settings = {"judge_model": options.judge_model}

        super().__init__(config=config | {"metric_list": []})
        self.pipelines = {"none": self._score}
        if _PROBE not in self._question(self.task_docs[0], _PROBE):
            raise UserError("The rubric never shows the judge the reply. Put {{reply}} in it.")

    def check_scoring(self) -> None:
        self._judge.check()

    def stop_scoring(self) -> None:
        self._judge.stop()

    def aggregation(self) -> dict[str, Callable[[list[float]], float]]:
        return {_SCORE: mean, _MISSING: mean}

    def higher_is_better(self) -> dict[str, bool]:
        return {_SCORE: True, _MISSING: False}

    def _score(self, responses: Responses) -> Score:
        replies = [reply.conclusion for reply in responses.replies]
        judgements = [self._judge.judge(self._question(responses.doc, reply), self._scores) for reply in replies]
        scores = [self._scores[judgement.verdict] for judgement in judgements if judgement.verdict is not None]
        metrics = ({_SCORE: mean(scores)} if scores else {}) | {_MISSING: 1 - len(scores) / len(replies)}
        details = {
            "verdicts": [judgement.verdict or MISSING_VERDICT for judgement in judgements],
            "reasons": [judgement.explanation for judgement in judgements],
        }
        return Score(replies, metrics, details)

    def _question(self, doc: Mapping[str, Any], reply: str) -> str:
        own = {"prompt": self.doc_to_text(doc), "target": self.doc_to_target(doc)}
        return fill_in(self._rubric, own | dict(doc) | {"reply": reply})


def _checked_scores(verdicts: dict[Any, Any]) -> dict[str, float]:
    # YAML reads a bare yes or no as a truth value.
    named = {("yes" if name else "no") if isinstance(name, bool) else str(name): v for name, v in verdicts.items()}
    if len(named) < 2 or MISSING_VERDICT in named or not all(type(score) in (int, float) for score in named.values()):
        raise UserError(
            f"metadata.judge.verdicts must give numbers to two or more verdicts, none named {MISSING_VERDICT}. "
            "For example: {good: 1, partly: 0.5, bad: 0}."
        )
    return named
