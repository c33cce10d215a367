"""What a job's row says: a line of scores and verdicts, and the classic app's chips."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from dllm_runner.analysis.runs import Run
from dllm_runner.analysis.scales import Scale
from dllm_runner.analysis.scores import Score, metric_label, metrics_of
from dllm_runner.plugin.jobs import MOST_BARS
from dllm_runner.plugin.scores import headlines, other_metrics
from dllm_runner.plugin.wording import MARK_SYMBOLS, whose

# In characters, measured in Transformer Lab 0.30 in a window of 1440 pixels. It cuts a chip off together with its
# number, and draws the same labels side by side under its chart.
CHIP_WIDTH = 28
CHART_WIDTH = 92
_MOST_BARS_WITH_OTHER_METRICS = 6
_MOST_IN_SUMMARY = 8

Pair = dict[str, Any]  # One of a comparison's `comparisons`.


def weights_of(run: Run) -> tuple[str, str | None]:
    return run.results["model"]["name"], (run.results["adaptor"] or {}).get("name")


def whose_runs(runs: Sequence[Run]) -> str:
    """Only the model, where the runs have different adaptors."""
    weights = list(dict.fromkeys(map(weights_of, runs)))
    return whose(*weights[0]) if len(weights) == 1 else PurePath(weights[0][0]).name


def summary_line(runs: Sequence[Run], pairs: Sequence[Pair] = ()) -> str:
    """Each score in words, with its verdict against each baseline. Unlike a chip, this line wraps."""
    parts = []
    shown = _shown(runs, _MOST_IN_SUMMARY)
    for run, score in shown:
        words = [score.task]
        if any(other.task == score.task and other.metric != score.metric for _, other in shown):
            words.append(metric_label(score.metric))
        if setting := _setting(run):
            words += ["at", *(f"{name}={value}" for name, value in setting.items())]
        words.append(score.scale.score(score.value))
        if score.marks:
            words.append(f"({', '.join(score.marks)})")
        parts.append(" ".join(words) + "".join(_verdict(pair, score) for pair in pairs))
    rest = len(parts) - _MOST_IN_SUMMARY
    return f"{whose_runs(runs)}: {'; '.join(parts[:_MOST_IN_SUMMARY])}{f'; and {rest} more' if rest > 0 else ''}."


def chips(runs: Sequence[Run]) -> dict[str, float]:
    """Rounded scores, under labels that fit on a chip and, for up to MOST_BARS, under the chart."""
    shown = [(run, score) for run, score in _shown(runs, _MOST_BARS_WITH_OTHER_METRICS) if score.value is not None]
    bar_width = CHART_WIDTH // len(shown) if 0 < len(shown) <= MOST_BARS else CHART_WIDTH
    several_adaptors = len(set(map(weights_of, runs))) > 1
    names_task = not runs[0].name or len({score.task for _, score in shown}) > 1

    def label(number: int, run: Run, score: Score, prefix: str) -> str:
        """What tells this score from the others. The first also names the weights, for the chart's sake."""
        model, adaptor = weights_of(run)
        words = [PurePath(adaptor or ("base" if several_adaptors else model)).name] * (several_adaptors or number == 1)
        words += [score.task] * names_task + [_short_setting(run), _short_metric(run, score)]
        marks = "".join(MARK_SYMBOLS.get(mark, MARK_SYMBOLS["as noted"]) for mark in score.marks)
        width = min(CHIP_WIDTH - len(f": {score.value:.5f}"), bar_width) - len(prefix + marks)
        return prefix + _fit(list(filter(None, words)), width) + marks

    labels = [label(number, *item, "") for number, item in enumerate(shown, start=1)]
    if len(set(labels)) < len(labels):  # The chart would draw one bar for both.
        labels = [label(number, *item, f"{number} ") for number, item in enumerate(shown, start=1)]
    return {text: round(score.value or 0.0, 4) for text, (_, score) in zip(labels, shown, strict=True)}


def _shown(runs: Sequence[Run], room: int) -> list[tuple[Run, Score]]:
    """Every headline, and the other metrics too if there is room for all. A task's scores stand together."""
    shown = [(run, score) for run in runs for score in headlines(run.results)]
    others = [(run, score) for run in runs for score in other_metrics(run.results)]
    tasks = [score.task for _, score in shown]
    return sorted(shown + others if len(shown + others) <= room else shown, key=lambda item: tasks.index(item[1].task))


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


def _short_setting(run: Run) -> str:
    values = {name: value for name, value in _setting(run).items() if name != "adaptor"}
    return ",".join(value if len(values) > 1 else f"{name}={value}" for name, value in values.items())


def _short_metric(run: Run, score: Score) -> str:
    """Nothing for the headline, and "flexible" for exact_match,flexible-extract beside exact_match,strict-match."""
    headline = metrics_of(run.results, score.task)[0]
    name, _, filter_name = score.metric.partition(",")
    if score.metric == headline:
        return ""
    return filter_name.partition("-")[0] if headline.startswith(f"{name},") else name


def _fit(words: list[str], width: int) -> str:
    """Shortens the longest words in the middle, since names tend to differ at their ends."""
    sizes = [len(word) for word in words]
    while sum(sizes) + len(sizes) - 1 > width and max(sizes) > 1:
        sizes[sizes.index(max(sizes))] -= 1
    return " ".join(
        word if size == len(word) else f"{word[: size // 2]}…{word[len(word) - (size - 1) // 2 :]}"
        for word, size in zip(words, sizes, strict=True)
    )
