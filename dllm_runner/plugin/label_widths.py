"""How much of a label the classic app has room for, in ems, in a window of 1440 pixels."""

from collections.abc import Collection

CHIP_WIDTH = 215 / 14  # The app cuts a longer chip off, and its number with it.
CHART_WIDTH = 510 / 11  # The chart draws the chips' labels side by side.


def text_width(text: str) -> float:
    """In DejaVu Sans, which is wider than the other fonts that browsers pick."""
    from matplotlib.font_manager import FontProperties  # Slow to import, and only a complete job needs it.
    from matplotlib.textpath import text_to_path

    font = FontProperties(family="DejaVu Sans", size=1)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]


def fit_under_chart(labels: Collection[str]) -> bool:
    return all(text_width(label) <= CHART_WIDTH / len(labels) for label in labels)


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
