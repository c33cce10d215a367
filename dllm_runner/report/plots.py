"""The pages' plots, as SVG images. Matplotlib is imported only when one is drawn: it takes half a second."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from dllm_runner.report.layout import Plot
from dllm_runner.report.plain_text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STYLE: dict[Any, Any] = {
    "axes.edgecolor": "#9aa3ad",
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "grid.color": "#e8ebef",
    "svg.fonttype": "none",  # The browser draws the text, so any script shows.
    "svg.hashsalt": "dllm",
    "text.parse_math": False,
    "text.usetex": False,
}


class Bar(NamedTuple):
    label: str
    value: float
    interval: Sequence[float] | None
    published: float | None = None


class Dot(NamedTuple):
    label: str
    x: float
    value: float
    interval: Sequence[float] | None


def intervals(bars: Sequence[Bar], caption: str, *, around_zero: bool = False) -> Plot:
    """Shares, one to a row, in percent."""
    with _axes(6, 0.7 + 0.27 * len(bars)) as axes:
        for row, bar in enumerate(bars):
            axes.errorbar(100 * bar.value, row, xerr=_reach(bar), fmt="o", color="#2f5fd0", capsize=3, clip_on=False)
            if bar.published is not None:
                axes.plot(100 * bar.published, row, "D", color="#c2570c", markerfacecolor="none")
        if around_zero:
            axes.axvline(0, color="#1c2430", linewidth=0.8)
        else:
            axes.set_xlim(0, 100)
        axes.set_yticks(range(len(bars)), [_fitted(bar.label) for bar in bars])
        axes.set(xlabel=caption, ylim=(len(bars) - 0.5, -0.5))
        return _image(axes, caption)


def curves(lines: Mapping[str, Sequence[Dot]], x_label: str, y_label: str) -> Plot:
    """Shares in percent against a cost, with a line for each entry."""
    with _axes(5, 3.6) as axes:
        for name, dots in lines.items():
            ordered = sorted(dots, key=lambda dot: dot.x)
            xs, ys = [dot.x for dot in ordered], [100 * dot.value for dot in ordered]
            (line,) = axes.plot(xs, ys, "o-", label=_fitted(name))
            for dot, y in zip(ordered, ys, strict=True):
                axes.errorbar(dot.x, y, yerr=_reach(dot), color=line.get_color(), alpha=0.3, capsize=3)
                axes.annotate(
                    _fitted(dot.label), (dot.x, y), (4, 4), textcoords="offset points", color=line.get_color(), size=8
                )
        if len(lines) > 1:
            axes.legend(frameon=False)
        all_xs = [dot.x for dot in chain(*lines.values())]
        if max(all_xs) > 10 * min(all_xs) > 0:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel=x_label, ylabel=printable(y_label))
        axes.margins(x=0.1)
        return _image(axes, f"{y_label} against {x_label.lower()}")


def _fitted(label: str) -> str:
    """A longer label would squeeze the plot away."""
    return printable(label if len(label) <= 44 else f"{label[:21]}…{label[-22:]}")


def _reach(mark: Bar | Dot) -> list[list[float]] | None:
    if mark.interval is None:
        return None
    low, high = mark.interval
    return [[max(0, 100 * (mark.value - low))], [max(0, 100 * (high - mark.value))]]


@contextmanager
def _axes(width: float, height: float) -> Iterator["Axes"]:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # Only measured with Matplotlib's font.
        yield Figure(figsize=(width, height), layout="constrained").subplots()


def _image(axes: "Axes", description: str) -> Plot:
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    return Plot(f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}", description)
