"""What a job's row says: a line of scores and verdicts, and the classic app's chips."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from dllm_runner.errors import redact
from dllm_runner.plugin.labels import (
    CHART_LENGTH,
    CHIP_LENGTH,
    SHORTEST_WORD,
    fit_under_chart,
    short_metric,
    shorten,
    symbols,
    whose,
)
from dllm_runner.plugin.saved_form import as_pairs
from dllm_runner.plugin.scores import RunScore, by_task, headlines, other_metrics
from dllm_runner.results import Results, Scale, Score
from dllm_runner.results.scores import metric_label

_MOST_CHIPS_WITH_OTHER_METRICS = 4
_MOST_IN_SUMMARY = 8
_LONGEST_SETTINGS = 200  # In characters. The log has all the settings.

Pair = dict[str, Any]  # One of a comparison's `comparisons`.


def whose_runs(runs: Sequence[Results]) -> str:
    """Names the runs' weights. If the runs have different adaptors, it names only the model."""
    weights = list(dict.fromkeys(run.weights for run in runs))
    return whose(*weights[0]) if len(weights) == 1 else PurePath(weights[0][0]).name


def settings_line(given: Mapping[str, Any], runs: Sequence[Results]) -> str:
    """The options that the form set. One that every task resolved to the same value is given with that value."""
    resolved = [task.settings for run in runs for task in run.tasks_run]
    values = dict(given)
    for name in given:
        ran = [settings[name] for settings in resolved if name in settings]
        if ran and type(ran[0]) is type(given[name]) and ran.count(ran[0]) == len(ran):
            values[name] = ran[0]
    return textwrap.shorten(redact(as_pairs(values)), _LONGEST_SETTINGS, placeholder=" …")


def summary_line(runs: Sequence[Results], pairs: Sequence[Pair] = ()) -> str:
    """Each score in words, with its verdict against each baseline. Unlike a chip, this line wraps."""
    parts = []
    shown = _shown(runs, _MOST_IN_SUMMARY)
    common = {score.marks for _, score in shown}
    marks = common.pop() if len(common) == 1 and len(shown) > 1 else ()  # Marks on every score are said once.
    for run, score in shown:
        words = [score.task]
        if len(siblings := {other.metric for _, other in shown if other.task == score.task}) > 1:
            one_name = len({metric.partition(",")[0] for metric in siblings}) == 1
            words.append(metric_label(score.metric).rpartition(", ")[2] if one_name else metric_label(score.metric))
        if setting := _setting(run):
            words += ["at", *(f"{name}={value}" for name, value in setting.items())]
        words.append(score.scale.score(score.value))
        if score.marks and not marks:
            words.append(f"({', '.join(score.marks)})")
        parts.append(" ".join(words) + "".join(_verdict(pair, score) for pair in pairs))
    if (rest := len(parts) - _MOST_IN_SUMMARY) > 0:
        parts[_MOST_IN_SUMMARY:] = [f"and {rest} more"]
    return f"{whose_runs(runs)}: {'; '.join(parts)}." + (f" All: {', '.join(marks)}." if marks else "")


def chips(runs: Sequence[Results]) -> dict[str, float]:
    """Rounded scores, under labels that fit on a chip and, if they stay legible, under the chart."""
    shown = [(run, score) for run, score in _shown(runs, _MOST_CHIPS_WITH_OTHER_METRICS) if score.value is not None]
    several_adaptors = len({run.weights for run in runs}) > 1
    needs_task = len(runs) == 1 or len({score.task for _, score in shown}) > 1

    def label(number: int, run: Results, score: Score, *, charted: bool, numbered: bool) -> str:
        """Says what tells this score from the others. The first label also names the weights, as the chart does not."""
        model, adaptor = run.weights
        weights = PurePath(adaptor or ("base" if several_adaptors else model)).name
        words = [weights] if several_adaptors or number == 1 else []
        words += [score.task if needs_task else "", _short_setting(run, with_name=not words), _short_metric(run, score)]
        room = CHIP_LENGTH - len(f": {score.value:.5f}")
        return shorten(
            words,
            min(room, CHART_LENGTH / len(shown)) if charted else room,
            shortest=SHORTEST_WORD if charted and CHART_LENGTH / len(shown) < room else 1,
            prefix=f"{number} " if numbered else "",
            suffix=symbols(score.marks),
        )

    # Labels that come out alike get numbers.
    for charted, numbered in ((True, False), (True, True), (False, False), (False, True)):
        labels = [label(number, *item, charted=charted, numbered=numbered) for number, item in enumerate(shown, 1)]
        if fit_under_chart(labels) if charted else len(set(labels)) == len(labels):
            break
    return {text: round(score.value or 0.0, 4) for text, (_, score) in zip(labels, shown, strict=True)}


def _shown(runs: Sequence[Results], room: int) -> list[RunScore]:
    """Every headline, and the other metrics too if there is room for all."""
    shown, others = headlines(runs), other_metrics(runs)
    return by_task(shown + others if len(shown + others) <= room else shown)


def _verdict(pair: Pair, score: Score) -> str:
    for compared in pair["scores"]:
        if (compared["task"], compared["metric"]) == (score.task, score.metric):
            scale = Scale(compared["scale"])
            change = scale.change(compared["difference"]) + (" points" if scale is Scale.SHARE else "")
            baseline = f"{scale.score(compared['baseline'])} for {pair['baseline']}"
            return f" against {baseline} ({change}, {compared['verdict']})"
    return ""


def _setting(run: Results) -> dict[str, str]:
    """The varied options of a sweep's run. Its name is its folder's, such as adaptor=mine-1f2e3d4c+cache=dual."""
    values = dict(part.partition("=")[::2] for part in run.name.split("+") if part)
    return values | {"adaptor": PurePath(run.weights[1] or "none").name} if "adaptor" in values else values


def _short_setting(run: Results, *, with_name: bool) -> str:
    values = {name: value for name, value in _setting(run).items() if name != "adaptor"}
    return ",".join(f"{name}={value}" if with_name and len(values) == 1 else value for name, value in values.items())


def _short_metric(run: Results, score: Score) -> str:
    headline = run.tasks[score.task].keys[0]
    return "" if score.metric == headline else short_metric(score.metric, [headline])
