"""How much of a label the apps have room for, in ems, in a window of 1440 pixels."""

from collections.abc import Collection
from functools import cache
from unicodedata import east_asian_width

CHIP_WIDTH = 215 / 14  # The classic app cuts a longer chip off, and its number with it.
CHART_WIDTH = 510 / 11  # Its chart draws the chips' labels side by side.
WIDE_CHART_WIDTH = 940 / 11  # The current app's does so with a table's.
SHORTEST_WORD = 7  # Labels are not cut further for the sake of a chart.


def text_width(text: str) -> float:
    return sum(map(_character_width, text))


def fit_under_chart(labels: Collection[str], width: float = CHART_WIDTH) -> bool:
    """Also whether they differ, since a chart draws one bar for two scores of one label."""
    return len(set(labels)) == len(labels) and all(text_width(label) <= width / len(labels) for label in labels)


def shorten(words: list[str], room: float, *, shortest: int = 1, prefix: str = "", suffix: str = "") -> str:
    """Cuts the middle out of the longest words, since names tend to differ at their ends."""
    sizes = [len(word) for word in words]
    while True:
        cut = (
            word if size == len(word) else f"{word[: size // 2]}…{word[len(word) - (size - 1) // 2 :]}"
            for word, size in zip(words, sizes, strict=True)
        )
        text = prefix + " ".join(filter(None, cut)) + suffix
        if text_width(text) <= room or max(sizes) <= shortest:
            return text
        sizes[sizes.index(max(sizes))] -= 1


@cache
def _character_width(character: str) -> float:
    """In DejaVu Sans, which is wider than the other fonts that browsers pick."""
    if east_asian_width(character) in ("W", "F"):  # That font lacks these.
        return 1.0
    from matplotlib.font_manager import FontProperties  # Slow to import, and only a job with scores needs it.
    from matplotlib.textpath import text_to_path

    font = FontProperties(family="DejaVu Sans", size=1)
    between, empty = (text_to_path.get_text_width_height_descent(f"|{c}|", font, False)[0] for c in (character, ""))
    return between - empty
