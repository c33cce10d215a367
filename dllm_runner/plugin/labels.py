"""Short labels for scores, where the apps have little room."""

from collections.abc import Collection, Iterable
from pathlib import PurePath

from rich.cells import cell_len

# About how many characters fit, in a window of 1440 pixels. A wide character, as in Chinese, counts as two.
CHIP_LENGTH = 26  # The classic app cuts a longer chip off, and its number with it.
CHART_LENGTH = 76  # The classic app's chart draws all the chips' labels side by side.
WIDE_CHART_LENGTH = 140  # The current app's chart does so with a table's labels.
SHORTEST_WORD = 7  # Words are not cut further than this for the sake of a chart.

MARK_SYMBOLS = {"partial": "*", "approximate": "~", "upper bound": "≤", "lower bound": "≥", "as noted": "†"}


def whose(model: str | None, adaptor: str | None) -> str:
    """A short name for the weights that a score belongs to."""
    names = " + ".join(PurePath(name).name for name in (model, adaptor) if name)
    return names if adaptor else f"{names}, no adaptor"


def symbols(marks: Iterable[str]) -> str:
    return "".join(MARK_SYMBOLS.get(mark, MARK_SYMBOLS["as noted"]) for mark in marks)


def short_metric(metric: str, beside: Iterable[str]) -> str:
    """A metric's name. If the metrics beside it have that name too, it is the start of its filter, like "flexible"."""
    name, _, filter_name = metric.partition(",")
    return filter_name.partition("-")[0] if all(other.startswith(f"{name},") for other in beside) else name


def fit_under_chart(labels: Collection[str], length: int = CHART_LENGTH) -> bool:
    """The labels must also differ, since a chart draws one bar for two scores with the same label."""
    return len(set(labels)) == len(labels) and all(cell_len(label) <= length / len(labels) for label in labels)


def shorten(words: list[str], room: float, *, shortest: int = 1, prefix: str = "", suffix: str = "") -> str:
    """Joins words into a label that fits. It cuts the middle out of the longest, since names differ at their ends."""
    sizes = [len(word) for word in words]
    while True:
        cut = (
            word if size == len(word) else f"{word[: size // 2]}…{word[len(word) - (size - 1) // 2 :]}"
            for word, size in zip(words, sizes, strict=True)
        )
        text = prefix + " ".join(filter(None, cut)) + suffix
        if cell_len(text) <= room or max(sizes) <= shortest:
            return text
        sizes[sizes.index(max(sizes))] -= 1
