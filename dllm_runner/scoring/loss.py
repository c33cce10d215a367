"""A task that reports the model's loss, in nats a token, on some texts or on the answers to some questions."""

import math
from collections.abc import Sequence
from typing import Any

from lm_eval.api.metrics import weighted_perplexity
from lm_eval.api.task import ConfigurableTask

from dllm_runner.options import Options
from dllm_runner.scoring.protocol import Responses, Score, Scorer

LOSS = "loss"
# Documents differ far more than the estimates for one document do, so more samples would hardly narrow the interval.
LOSS_MC_NUM = 16


def ratio_of_sums(pairs: Sequence[tuple[float, int]]) -> float:
    """Every token weighs the same, however long its document is."""
    tokens = sum(count for _, count in pairs)
    return sum(nats for nats, _ in pairs) / tokens if tokens else math.nan


class LossTask(ConfigurableTask, Scorer):
    def __init__(self, config: dict[str, Any]) -> None:
        metrics = [
            {"metric": name, "aggregation": aggregation, "higher_is_better": False}
            for name, aggregation in ((LOSS, ratio_of_sums), ("perplexity", weighted_perplexity))
        ]
        metadata = config["metadata"] | {"scales": {LOSS: "number"}}
        # With `process_results`, lm-eval does not look for our metrics in its registry. The pipeline does the scoring.
        super().__init__(config=config | {"metric_list": metrics, "metadata": metadata, "process_results": _score})
        self.pipelines = {"none": _score}


def loss_task(config: dict[str, Any], options: Options) -> LossTask | None:
    return LossTask(config) if (config.get("metadata") or {}).get("table_loss") else None


def _score(responses: Responses) -> Score:
    response = responses.by_request[0][0]
    loglikelihood = response[0] if isinstance(response, tuple) else response
    tokens = responses.scored_tokens
    return Score(loglikelihood, {LOSS: (-loglikelihood, tokens), "perplexity": (loglikelihood, tokens)})
