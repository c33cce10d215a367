"""The order in which a run's replies were filled in: a picture of position against step, and two figures."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dllm_runner.report import plots
from dllm_runner.report.layout import Element, Heading, Paragraph, Plot, fill_template, svg_url
from dllm_runner.report.sample_data import SavedReplies
from dllm_runner.report.tables import Columns, Table
from dllm_runner.results import Results

MOST_REPLIES = 1000  # Of each task. More would change neither the picture nor the figures.
MOST_PANELS = 6
MOST_BINS = 48  # Along each axis.

_DESCRIPTION = "Position in the reply against the step that committed it"
_KEY = (
    "Darker means that more of a position's tokens were committed at that step. Decoding from left to right, one token "
    "a step, is the diagonal. A token is in order if no mask was left before it once its step was over. Its distance "
    "is how many places it was from its turn. Only the reply counts, and not the padding after it."
)


class DecodingOrder(NamedTuple):
    task: str
    replies: int
    in_order: float  # The share of tokens. It is 1 for decoding from left to right.
    distance: float  # The mean over tokens. It is 0 for decoding from left to right.
    picture: plots.Density

    @classmethod
    def of(cls, task: str, replies: Sequence[Sequence[int]]) -> "DecodingOrder":
        """Each reply is the step that committed each of its tokens. The tokens of one step count as left to right."""
        positions, steps = np.concatenate([np.arange(len(own)) for own in replies]), np.concatenate(replies)
        latest_so_far = np.concatenate([np.maximum.accumulate(own) for own in replies])
        by_turn = np.concatenate([np.argsort(own, kind="stable") for own in replies])
        counts, step_edges, position_edges = np.histogram2d(steps, positions, (_edges(steps), _edges(positions)))
        picture = plots.Density(counts / counts.sum(axis=0), int(position_edges[-1]), int(step_edges[-1]))
        in_order, distance = (steps == latest_so_far).mean(), np.abs(by_turn - positions).mean()
        return cls(task, len(replies), float(in_order), float(distance), picture)


_COLUMNS: Columns = {
    "Task": lambda order: order.task,
    "Replies": lambda order: f"{order.replies:,}",
    "Tokens in order": lambda order: f"{order.in_order:.1%}",
    "Mean distance from left to right": lambda order: f"{order.distance:.2f} tokens",
}


def order_elements(run: Results, replies: SavedReplies, *, for_print: bool) -> Iterator[Element]:
    """Yields nothing for a run without traces, such as a backend's. With `for_print`, the picture can be saved."""
    orders = list(_orders(run, replies))
    if not orders:
        return
    panels = {order.task: order.picture for order in orders[:MOST_PANELS]}
    yield Heading("Order of decoding")
    yield plots.densities(panels, "decoding-order", _DESCRIPTION) if for_print else _drawn_quickly(panels)
    yield Paragraph(_KEY + f" The picture has the first {MOST_PANELS} tasks." * (len(orders) > MOST_PANELS))
    yield Table.of(orders, _COLUMNS, numeric=(1, 2, 3))


def _orders(run: Results, replies: SavedReplies) -> Iterator[DecodingOrder]:
    # The journal may also hold replies that are no longer part of the run, as after a lower limit.
    keys = [(sample["task"], key) for sample in run.samples() for key in sample.get("keys", ())] if replies else []
    for task in run.headline_tasks:
        names = {subtask.name for subtask in task.subtasks}
        own = [key for name, key in keys if name in names]
        answers = filter(None, map(replies.whole, own[:: -(-len(own) // MOST_REPLIES) or 1]))
        traced = (answer.trace.steps[: answer.cost.reply_tokens] for answer in answers if answer.trace)
        committed = ([step for step in steps if step is not None] for steps in traced)
        if (steps := list(filter(None, committed))) and not task.averaged:
            yield DecodingOrder.of(task.name, steps)


def _edges(values: NDArray[np.int64]) -> NDArray[np.int64]:
    """Bins that each hold the same number of whole values."""
    count = int(values.max()) + 1
    size = -(-count // MOST_BINS)
    return np.arange(0, count + size, size)


def _drawn_quickly(panels: dict[str, plots.Density]) -> Plot:
    """The picture from a template. Every run writes a report, and Matplotlib would add about a second to each."""
    svg = fill_template("order.svg", panels={plots.fitted(task, 36): picture for task, picture in panels.items()})
    return Plot(svg_url("".join(svg).encode()), _DESCRIPTION, "decoding-order", None, ())
