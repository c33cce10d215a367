"""Headings, sentences and tables that can be shown in a terminal, in a log, as Markdown or in a page."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rich import box, table
from rich.console import Console
from rich.text import Text

from dllm_runner.report.plain_text import printable


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str
    warning: bool = False
    colour: str = ""  # On a terminal.

    def __str__(self) -> str:
        return f"Warning: {self.text}" if self.warning else self.text


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    numeric: Sequence[int] = ()  # Columns to align to the right.
    folded: bool = False  # Long or secondary: closed in a page, and left out elsewhere.
    log_lines: Sequence[str] = ()  # What stands for the table in a log.
    texts: Sequence["Texts"] = ()  # What a folded table holds below its rows.


@dataclass(frozen=True)
class Plot:
    """Only a page shows it."""

    url: str
    description: str
    name: str  # For its files.
    figure: Any  # Matplotlib's.
    data: Sequence[dict[str, Any]]  # What it draws, on the scale of results.json.


@dataclass(frozen=True)
class Texts:
    """Whole texts with their line breaks, each under a label. A page has them side by side, and closed."""

    title: str
    texts: Sequence[tuple[str, str]]


Block = Heading | Paragraph | Table | Plot | Texts


def print_blocks(blocks: Iterable[Block], console: Console | None = None) -> None:
    console = console or Console(width=None if sys.stdout.isatty() else 160)
    for block in blocks:
        if isinstance(block, Heading):
            console.print(Text("\n") + _plain(block.text, "bold"))
        elif isinstance(block, Paragraph):
            console.print(_plain(str(block), "yellow" if block.warning else block.colour), soft_wrap=True)
        elif isinstance(block, Table) and not block.folded:
            if block.title:
                console.print(_plain(block.title, "italic"), soft_wrap=True)
            grid = table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
            for index, column in enumerate(block.columns):
                grid.add_column(_plain(column), justify="right" if index in block.numeric else "left", overflow="fold")
            for row in block.rows:
                grid.add_row(*map(_plain, row))
            console.print(grid)
        elif isinstance(block, Texts):
            console.print(_plain(block.title, "italic"), soft_wrap=True)
            for label, text in block.texts:
                console.print(_plain(f"  {label}:", "bold"), soft_wrap=True)
                for line in text.split("\n"):
                    console.print(_plain(f"    {line}"), soft_wrap=True)


def to_lines(blocks: Iterable[Block]) -> Iterator[str]:
    """For a log, which may wrap lines and so cannot hold a table."""
    for block in blocks:
        if isinstance(block, Heading | Paragraph):
            yield printable(block.text if isinstance(block, Heading) else str(block))
        elif isinstance(block, Table):
            yield from map(printable, block.log_lines)


def to_markdown(blocks: Iterable[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Heading):
            parts.append(f"## {markdown_escaped(block.text)}")
        elif isinstance(block, Paragraph):
            parts.append(("> **Warning:** " if block.warning else "") + markdown_escaped(block.text))
        elif isinstance(block, Table) and not block.folded:
            rule = ["--:" if index in block.numeric else "---" for index in range(len(block.columns))]
            lines = [map(markdown_escaped, block.columns), rule, *(map(markdown_escaped, row) for row in block.rows)]
            if block.title:
                parts.append(f"### {markdown_escaped(block.title)}")
            parts.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
        elif isinstance(block, Texts):
            parts.append(f"#### {markdown_escaped(block.title)}")
            for label, text in block.texts:
                indented = "\n".join(f"    {printable(line)}" for line in text.split("\n"))
                parts += [f"**{markdown_escaped(label)}**", indented]
    return "\n\n".join(parts) + "\n"


def _plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def markdown_escaped(text: str) -> str:
    # An underscore inside a word, as in arc_easy, is no markup.
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", printable(text))
