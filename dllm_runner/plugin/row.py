"""What a job's row says: a line of scores and verdicts, and the classic app's chips."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from dllm_runner.analysis.runs import Run
from dllm_runner.analysis.scales import Scale
from dllm_runner.analysis.scores import Score, metric_label, metrics_of
from dllm_runner.errors import redact
from dllm_runner.plugin.label_widths import CHART_WIDTH, CHIP_WIDTH, SHORTEST_WORD, fit_under_chart, shorten, text_width
from dllm_runner.plugin.saved_form import as_pairs
from dllm_runner.plugin.scores import by_task, headlines, other_metrics
from dllm_runner.plugin.wording import short_metric, symbols, whose

_MOST_CHIPS_WITH_OTHER_METRICS = 4
_MOST_IN_SUMMARY = 8
_LONGEST_SETTINGS = 200  # The log has them all.

Pair = dict[str, Any]  # One of a comparison's `comparisons`.


def weights_of(run: Run) -> tuple[str, str | None]:
    return run.results["model"]["name"], (run.results["adaptor"] or {}).get("name")


def whose_runs(runs: Sequence[Run]) -> str:
    """Only the model, where the runs have different adaptors."""
    weights = list(dict.fromkeys(map(weights_of, runs)))
    return whose(*weights[0]) if len(weights) == 1 else PurePath(weights[0][0]).name


def settings_line(given: Mapping[str, Any], runs: Sequence[Run]) -> str:
    """The options that the form set. Where every task resolved one alike, such as `steps`, it is the value that ran."""
    resolved = [settings for run in runs for settings in run.results["settings"].values()]
    values = dict(given)
    for name in given:
        ran = [settings[name] for settings in resolved if name in settings]
        if ran and type(ran[0]) is type(given[name]) and ran.count(ran[0]) == len(ran):
            values[name] = ran[0]
    return textwrap.shorten(redact(as_pairs(values)), _LONGEST_SETTINGS, placeholder=" …")


def summary_line(runs: Sequence[Run], pairs: Sequence[Pair] = ()) -> str:
    """Each score in words, with its verdict against each baseline. Unlike a chip, this line wraps."""
    parts = []
    shown = _shown(runs, _MOST_IN_SUMMARY)
    common = {score.marks for _, score in shown}
    marks = common.pop() if len(common) == 1 and len(shown) > 1 else ()  # Said once, where every score has them.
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


def chips(runs: Sequence[Run]) -> dict[str, float]:
    """Rounded scores, under labels that fit on a chip and, if they stay legible, under the chart."""
    shown = [(run, score) for run, score in _shown(runs, _MOST_CHIPS_WITH_OTHER_METRICS) if score.value is not None]
    several_adaptors = len(set(map(weights_of, runs))) > 1
    needs_task = len(runs) == 1 or len({score.task for _, score in shown}) > 1

    def label(number: int, run: Run, score: Score, *, charted: bool, numbered: bool) -> str:
        """What tells this score from the others. The first also names the weights, for the chart's sake."""
        model, adaptor = weights_of(run)
        weights = PurePath(adaptor or ("base" if several_adaptors else model)).name
        words = [weights] if several_adaptors or number == 1 else []
        words += [score.task if needs_task else "", _short_setting(run, with_name=not words), _short_metric(run, score)]
        room = CHIP_WIDTH - text_width(f": {score.value:.5f}")
        return shorten(
            words,
            min(room, CHART_WIDTH / len(shown)) if charted else room,
            shortest=SHORTEST_WORD if charted and CHART_WIDTH / len(shown) < room else 1,
            prefix=f"{number} " if numbered else "",
            suffix=symbols(score.marks),
        )

    # Labels that come out alike get numbers.
    for charted, numbered in ((True, False), (True, True), (False, False), (False, True)):
        labels = [label(number, *item, charted=charted, numbered=numbered) for number, item in enumerate(shown, 1)]
        if fit_under_chart(labels) if charted else len(set(labels)) == len(labels):
            break
    return {text: round(score.value or 0.0, 4) for text, (_, score) in zip(labels, shown, strict=True)}


def _shown(runs: Sequence[Run], room: int) -> list[tuple[Run, Score]]:
    """Every headline, and the other metrics too if there is room for all."""
    shown = [(run, score) for run in runs for score in headlines(run.results)]
    others = [(run, score) for run in runs for score in other_metrics(run.results)]
    return by_task(shown + others if len(shown + others) <= room else shown)


def _verdict(pair: Pair, score: Score) -> str:
    for compared in pair["scores"]:
        if (compared["task"], compared["metric"]) == (score.task, score.metric):
            write = Scale(compared["scale"])
            change = write.change(compared["difference"]) + (" points" if write is Scale.SHARE else "")
            baseline = f"{write.score(compared['baseline'])} for {pair['baseline']}"
            return f" against {baseline} ({change}, {compared['verdict']})"
    return ""


def _setting(run: Run) -> dict[str, str]:
    """A sweep's run is named after its folder, as in adaptor=mine-1f2e3d4c+cache=dual."""
    values = dict(part.partition("=")[::2] for part in run.name.split("+") if part)
    return values | {"adaptor": PurePath(weights_of(run)[1] or "none").name} if "adaptor" in values else values


def _short_setting(run: Run, *, with_name: bool) -> str:
    values = {name: value for name, value in _setting(run).items() if name != "adaptor"}
    return ",".join(f"{name}={value}" if with_name and len(values) == 1 else value for name, value in values.items())


def _short_metric(run: Run, score: Score) -> str:
    headline = metrics_of(run.results, score.task)[0]
    return "" if score.metric == headline else short_metric(score.metric, [headline])
