"""Plots, for pages and for print. Matplotlib is imported only when one is drawn: it takes half a second."""

import io
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dllm_runner.errors import UserError
from dllm_runner.report.layout import Element, Plot, svg_url
from dllm_runner.report.plain_text import printable, show
from dllm_runner.report.tables import Table, write_csv
from dllm_runner.results import Scale

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PLOTS = "plots"

_WIDTH = 6.5  # In inches. This is the width of a paper's text, so the labels print at their own size.
_INK, _SOFT, _BLUE, _ORANGE = "#1c2430", "#5d6877", "#2f5fd0", "#c2570c"
_COLOURS = (_BLUE, _ORANGE, "#00875f", "#a8478a", "#2b93c9", "#8a6d00", "#6b7280")
_MARKERS = "osD^vP"  # One marker fewer than there are colours, so that 42 lines all look different.
_STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#9aa3ad",
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "grid.color": "#e8ebef",
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.fonttype": "none",  # The browser draws the text, so that any alphabet shows.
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


Lines = Mapping[str, Sequence[Dot]]  # By its entry in the legend, the dots of each line.


class Measure(NamedTuple):
    key: str
    title: str


class StepScore(NamedTuple):
    step: int
    value: float
    interval: Sequence[float] | None
    standing: str  # "best", "within noise" or "".


class Density(NamedTuple):
    shares: NDArray[np.float64]  # [bins of steps, bins of positions]. Each column adds up to 1.
    positions: int  # Where each axis ends.
    steps: int


def save_plots(elements: Iterable[Element], beside: Path, extension: str) -> None:
    """Writes each plot, and a CSV file of its data, into a folder in `beside`, and says where."""
    import matplotlib

    paths: list[Path] = []
    for plot in (element for element in elements if isinstance(element, Plot)):
        name = re.sub(r"[^\w=+-]+", "_", plot.name)[:80]
        path = beside / PLOTS / f"{name}.{extension}"
        if path in paths:
            path = path.with_stem(f"{name}-{len(paths) + 1}")
        try:
            path.parent.mkdir(exist_ok=True)
            with matplotlib.rc_context(_STYLE):
                plot.figure.savefig(path, dpi=300)
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}. Make room or grant access.") from error
        write_csv(path.with_suffix(".csv"), Table(list(plot.data[0]), [list(row.values()) for row in plot.data]))
        paths.append(path)
    if paths:
        show(f"Plots and their data: {paths[0].parent}", to_stderr=True)
    else:
        show("There is no plot to save: the page has none.", to_stderr=True)


def intervals(bars: Sequence[Bar], name: str, caption: str, *, around_zero: bool = False) -> Plot:
    """Draws shares in percent, one to a row, each with its interval."""
    with _axes(0.7 + 0.2 * around_zero + 0.27 * len(bars)) as axes:
        for row, bar in enumerate(bars):
            axes.errorbar(
                100 * bar.value, row, xerr=_error_bar(bar, 100), fmt="o", color=_BLUE, capsize=3, clip_on=False
            )
            if bar.published is not None:
                axes.plot(100 * bar.published, row, "D", color=_ORANGE, markerfacecolor="none")
        if around_zero:
            axes.axvline(0, color=_INK, linewidth=0.8)
            axes.set_title(fitted(name, 70), loc="right", size=9)
        else:
            axes.set_xlim(0, 100)
        axes.set_yticks(range(len(bars)), [fitted(bar.label) for bar in bars])
        axes.set(xlabel=caption, ylim=(len(bars) - 0.5, -0.5))
        data = [
            {"label": bar.label, **_figures(bar)} | ({} if around_zero else {"published": bar.published})
            for bar in bars
        ]
        return _plot(axes, name, caption, data)


def curves(panels: Mapping[str, Lines], x: Measure, task: str, metric: str, scale: Scale, bars: str) -> Plot:
    """Scores against a cost, in a panel for each model. `bars` says what the dots' intervals are.

    The panels share their axes and their legend. A lone panel has an empty name.
    """
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    styles = dict(zip(names, zip(cycle(_MARKERS), cycle(_COLOURS)), strict=False))
    columns = 3 if max(len(fitted(name)) for name in names) <= 24 else 2
    with _panels(len(panels), 3.7, 0.19 * -(-len(names) // columns), shared=True) as all_axes:
        unit, handles = 100 if scale is Scale.SHARE else 1, {}
        labels: list[list[tuple[str, tuple[float, float], Any]]] = []
        for axes, (model, lines) in zip(all_axes, panels.items(), strict=True):
            axes.set_title(fitted(model, 30), size=9)
            labels.append([])
            for name, dots in lines.items():
                marker, colour = styles[name][0], _INK if name == "plain" else styles[name][1]
                handles[name] = _draw_line(axes, dots, unit, marker, colour)
                labels[-1] += [(fitted(dot.label), (dot.x, unit * dot.value), colour) for dot in dots]
        first, figure = all_axes[0], all_axes[0].figure
        _score_axis(first, task, metric, scale, bars)
        first.set_xlabel(x.title)
        if len(panels) > 1:
            _label_all_panels(all_axes, note=first.get_title("right"))
        entries = [handles[name] for name in names], list(map(fitted, names))
        figure.legend(*entries, loc="outside lower center", ncols=columns, frameon=False, fontsize=8)
        _scale_x(first, [dot.x for lines in panels.values() for dots in lines.values() for dot in dots], len(panels))
        figure.draw_without_rendering()  # type: ignore[union-attr]
        for axes, own in zip(all_axes, labels, strict=True):
            _annotate(axes, own)
        data = [
            ({"model": model} if model else {}) | {"curve": name, "label": dot.label, x.key: dot.x, **_figures(dot)}
            for model, lines in panels.items()
            for name, dots in lines.items()
            for dot in dots
        ]
        return _plot(first, f"{task}-{x.key}", f"{task} against: {x.title}", data)


def _draw_line(axes: "Axes", dots: Sequence[Dot], unit: int, marker: str, colour: str) -> Any:
    """Returns the line, for the legend."""
    ordered = sorted(dots, key=lambda dot: dot.x)
    xs, ys = [dot.x for dot in ordered], [unit * dot.value for dot in ordered]
    only_plain = all(dot.plain for dot in dots)
    style: dict[str, Any] = {"marker": "*", "ms": 11, "ls": ":"} if only_plain else {"marker": marker, "ms": 5}
    (line,) = axes.plot(xs, ys, color=colour, linewidth=1.2, **style)
    for dot, y in zip(ordered, ys, strict=True):
        axes.errorbar(dot.x, y, yerr=_error_bar(dot, unit), color=colour, alpha=0.35, capsize=3, linewidth=1)
        if dot.plain:
            axes.axhline(y, color=colour, linestyle=":", linewidth=1)
    return line


def _label_all_panels(all_axes: Sequence["Axes"], note: str) -> None:
    """Gives the first panel's axis labels to the panels at the left and at the bottom, and its note to the figure."""
    first = all_axes[0]
    first.set_title("", loc="right")
    first.figure.suptitle(note, x=0.99, ha="right", size=8, color=_SOFT)
    across, x_label, y_label = _across(len(all_axes)), first.get_xlabel(), first.get_ylabel()
    for index, axes in enumerate(all_axes):
        is_lowest = index + across >= len(all_axes)
        axes.tick_params(labelbottom=is_lowest)
        axes.set_xlabel(textwrap.fill(x_label, 84 // across) if is_lowest else "")
        axes.set_ylabel("" if index % across else y_label)


def training_curve(points: Sequence[StepScore], task: str, metric: str, scale: Scale) -> Plot:
    """Scores against the training step. The base's score, at step 0, is also drawn across the plot."""
    with _axes(3.6) as axes:
        unit = _score_axis(axes, task, metric, scale, "95% interval")
        axes.plot([point.step for point in points], [unit * point.value for point in points], color=_BLUE, lw=1.2)
        for point in points:
            error_bar = _error_bar(point, unit)
            axes.errorbar(
                point.step, unit * point.value, yerr=error_bar, color=_BLUE, alpha=0.35, capsize=3, linewidth=1
            )
        styles: dict[str, dict[str, Any]] = {
            "best": {"label": "best", "marker": "*", "markersize": 12, "color": _ORANGE},
            "within noise": {"label": "within its noise", "marker": "o", "color": _BLUE},
            "": {"label": "others", "marker": "o", "color": _BLUE, "markerfacecolor": "white"},
        }
        for standing, style in styles.items():
            if own := [point for point in points if point.standing == standing]:
                axes.plot([point.step for point in own], [unit * point.value for point in own], ls="none", **style)
        if points[0].step == 0:
            axes.axhline(unit * points[0].value, color=_INK, linestyle=":", linewidth=1, label="base", zorder=1)
        axes.figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=8)
        axes.locator_params(axis="x", integer=True)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.set(xlabel="Training step")
        data = [{"step": point.step, **_figures(point), "standing": point.standing} for point in points]
        return _plot(axes, f"{task}-step", f"{task} against the training step", data)


def densities(panels: Mapping[str, Density], name: str, description: str) -> Plot:
    """For each task, the share of each position's tokens that each step committed."""
    with _panels(len(panels), 3.6) as all_axes:
        data = []
        for axes, (task, (shares, positions, steps)) in zip(all_axes, panels.items(), strict=True):
            rows, columns = shares.shape
            edges = np.linspace(0, positions, columns + 1), np.linspace(0, steps, rows + 1)
            axes.pcolormesh(*edges, np.sqrt(shares), cmap="Blues", vmin=0, vmax=1, rasterized=True)
            axes.set(xlabel="Position in the reply", ylabel="Step")
            axes.set_title(fitted(task, 30), size=9)
            axes.locator_params(integer=True)
            data += [
                {"task": task, "position": int(edges[0][x]), "step": int(edges[1][y]), "share": float(shares[y, x])}
                for y, x in np.argwhere(shares)
            ]
        return _plot(all_axes[0], name, description, data)


def _score_axis(axes: "Axes", task: str, metric: str, scale: Scale, bars: str) -> int:
    """Labels the y-axis, and returns what to multiply a score by."""
    axes.set_ylabel(f"{fitted(task)}\n{fitted(metric)}{' in percent' * (scale is Scale.SHARE)}")
    axes.set_title(f"Bars: {bars}", loc="right", size=8, color=_SOFT)
    return 100 if scale is Scale.SHARE else 1


def _annotate(axes: "Axes", labels: Sequence[tuple[str, tuple[float, float], Any]]) -> None:
    """Puts each label at the nearest free corner of its point, once the figure has been laid out.

    A label that finds no free corner is left out. The table beneath the plot has it.
    """
    from matplotlib.transforms import Bbox

    radius = 2.5 * axes.figure.dpi / 72
    pixels = axes.transData.transform([point for _, point, _ in labels])
    taken = [Bbox([pixel - radius, pixel + radius]) for pixel in pixels]
    for text, point, colour in (label for label in labels if label[0]):
        for rise, y, x in product((4, 13), (1, -1), (1, -1)):
            align: dict[str, Any] = {"ha": "left" if x > 0 else "right", "va": "bottom" if y > 0 else "top"}
            note = axes.annotate(text, point, (4 * x, rise * y), textcoords="offset points", c=colour, size=8, **align)
            box = note.get_window_extent()
            if not box.count_overlaps(taken) and axes.bbox.count_contains(box.corners()) == 4:
                taken.append(box.padded(radius))
                break
            note.remove()


def _scale_x(axes: "Axes", xs: Sequence[float], panels: int) -> None:
    """Logarithmic over a wide range, and otherwise from zero, so that a slight difference in cost looks slight."""
    from matplotlib.ticker import LogLocator

    axes.margins(0.08)
    if max(xs) > 8 * min(xs) > 0:
        axes.set_xscale("log")
        has_room = max(xs) < (1000 if panels == 1 else 100) * min(xs)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if has_room else (1,)))
        # Matplotlib's own labels are formulas, which `_STYLE` leaves unparsed.
        axes.xaxis.set_major_formatter(lambda x, _: f"{x:,.0f}" if x >= 1 else f"{x:.2g}")
        axes.minorticks_off()
    else:
        axes.set_xlim(0, 1.08 * max(xs) or 1)


def fitted(label: str, most: int = 44) -> str:
    """Cuts the middle out of a long label, which would leave no room for the plot."""
    return printable(label if len(label) <= most else f"{label[: most // 2 - 1]}…{label[-most // 2 :]}")


def _error_bar(mark: Bar | Dot | StepScore, unit: int) -> list[list[float]] | None:
    if mark.interval is None:
        return None
    low, high = mark.interval
    return [[max(0, unit * (mark.value - low))], [max(0, unit * (high - mark.value))]]


def _figures(mark: Bar | Dot | StepScore) -> dict[str, float | None]:
    low, high = mark.interval or (None, None)
    return {"value": mark.value, "low": low, "high": high}


@contextmanager
def _axes(height: float) -> Iterator["Axes"]:
    with _panels(1, height) as (axes,):
        yield axes


@contextmanager
def _panels(count: int, height: float, legend_height: float = 0, *, shared: bool = False) -> Iterator[list["Axes"]]:
    """A figure's panels, row by row. `height` is that of a figure with one panel, in inches."""
    import matplotlib
    from matplotlib.figure import Figure

    across = _across(count)
    down = -(-count // across)
    height = height if count == 1 else 0.8 + 2.2 * down
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # Matplotlib's font only measures the text.
        figure = Figure(figsize=(_WIDTH, height + legend_height), layout="constrained")
        panels = list(figure.subplots(down, across, sharex=shared, sharey=shared, squeeze=False).flat)
        for spare in panels[count:]:
            spare.remove()
        yield panels[:count]


def _across(panels: int) -> int:
    return 2 if panels == 4 else min(panels, 3)


def _plot(axes: "Axes", name: str, description: str, data: Sequence[dict[str, Any]]) -> Plot:
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    return Plot(svg_url(svg.getvalue()), description, name, axes.figure, data)
