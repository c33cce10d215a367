"""The pages' plots, as SVG images. Matplotlib is imported only when one is drawn: it takes half a second."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dllm_runner.analysis.curves import PLAIN
from dllm_runner.analysis.scales import Scale
from dllm_runner.report.layout import Plot
from dllm_runner.report.plain_text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_INK = "#1c2430"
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
    plain: bool  # Plain decoding, whose score is drawn across the plot.


def intervals(bars: Sequence[Bar], caption: str, *, around_zero: bool = False) -> Plot:
    """Shares, one to a row, in percent."""
    with _axes(6, 0.7 + 0.27 * len(bars)) as axes:
        for row, bar in enumerate(bars):
            axes.errorbar(
                100 * bar.value, row, xerr=_reach(bar, 100), fmt="o", color="#2f5fd0", capsize=3, clip_on=False
            )
            if bar.published is not None:
                axes.plot(100 * bar.published, row, "D", color="#c2570c", markerfacecolor="none")
        if around_zero:
            axes.axvline(0, color=_INK, linewidth=0.8)
        else:
            axes.set_xlim(0, 100)
        axes.set_yticks(range(len(bars)), [_fitted(bar.label) for bar in bars])
        axes.set(xlabel=caption, ylim=(len(bars) - 0.5, -0.5))
        return _image(axes, caption)


def curves(lines: Mapping[str, Sequence[Dot]], x_label: str, metric: str, scale: Scale) -> Plot:
    """Scores against a cost, with a line for each entry."""
    unit, y_label = (100, f"{metric} in percent") if scale is Scale.SHARE else (1, metric)
    with _axes(8.5, 4.6 + 0.1 * len(lines)) as axes:
        handles, labels = [], []
        for (name, dots), marker in zip(lines.items(), cycle("osD^vP")):
            ordered = sorted(dots, key=lambda dot: dot.x)
            xs, ys = [dot.x for dot in ordered], [unit * dot.value for dot in ordered]
            only_plain = all(dot.plain for dot in dots)
            style: dict[str, Any] = {"marker": "*", "markersize": 11, "ls": ":"} if only_plain else {"marker": marker}
            (line,) = axes.plot(xs, ys, color=_INK if name == PLAIN else None, **style)
            handles.append(line)
            colour = line.get_color()
            for dot, y in zip(ordered, ys, strict=True):
                axes.errorbar(dot.x, y, yerr=_reach(dot, unit), color=colour, alpha=0.35, capsize=3, linewidth=1)
                labels.append((_fitted(dot.label), (dot.x, y), colour))
                if dot.plain:
                    axes.axhline(y, color=colour, linestyle=":", linewidth=1)
        axes.figure.legend(handles, list(map(_fitted, lines)), loc="outside lower center", ncols=3, frameon=False)
        _scale_x(axes, [dot.x for dots in lines.values() for dot in dots])
        axes.set(xlabel=x_label, ylabel=_fitted(y_label))
        axes.margins(0.08)
        _annotate(axes, labels)
        return _image(axes, f"{y_label} against: {x_label}")


def _annotate(axes: "Axes", labels: Sequence[tuple[str, tuple[float, float], Any]]) -> None:
    """Puts each label at the corner of its point that is furthest from the other points and labels."""
    axes.autoscale_view()
    pixels = axes.transData.transform([point for _, point, _ in labels])
    taken = list(pixels)
    for (text, point, colour), pixel in zip(labels, pixels, strict=True):
        centres = {(x, y): np.add(pixel, (16 * x, 10 * y)) for x in (1, -1) for y in (1, -1)}
        others = np.array([spot for spot in taken if not np.array_equal(spot, pixel)]).reshape(-1, 2)
        x, y = max(centres, key=lambda corner: np.hypot(*(others - centres[corner]).T).min(initial=40))
        taken.append(centres[x, y])
        align: dict[str, Any] = {"ha": "left" if x > 0 else "right", "va": "bottom" if y > 0 else "top"}
        axes.annotate(text, point, (4 * x, 4 * y), textcoords="offset points", color=colour, size=8, **align)


def _scale_x(axes: "Axes", xs: Sequence[float]) -> None:
    """Logarithmic over a wide range. Matplotlib's own labels for that are formulas, which `_STYLE` leaves unparsed."""
    if max(xs) > 8 * min(xs) > 0:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(lambda x, _: f"{x:,.0f}" if x >= 1 else f"{x:.2g}")
        axes.minorticks_off()


def _fitted(label: str) -> str:
    """A longer label would squeeze the plot away."""
    return printable(label if len(label) <= 44 else f"{label[:21]}…{label[-22:]}")


def _reach(mark: Bar | Dot, unit: int) -> list[list[float]] | None:
    if mark.interval is None:
        return None
    low, high = mark.interval
    return [[max(0, unit * (mark.value - low))], [max(0, unit * (high - mark.value))]]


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
