"""Headings, sentences and tables that can be shown in a terminal, as Markdown or in a page."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from dllm_runner.report.plain_text import printable


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    numeric: Sequence[int] = ()  # Columns to align to the right.
    folded: bool = False  # Long or secondary: closed in a page, and left out elsewhere.


@dataclass(frozen=True)
class Plot:
    """Only a page shows it."""

    url: str
    description: str


Block = Heading | Paragraph | Table | Plot


def print_blocks(blocks: Iterable[Block]) -> None:
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 160)
    for block in blocks:
        if isinstance(block, Heading):
            console.print()
            console.print(_plain(block.text, "bold"))
        elif isinstance(block, Paragraph):
            text = f"Warning: {block.text}" if block.warning else block.text
            console.print(_plain(text, "yellow" if block.warning else ""), soft_wrap=True)
        elif isinstance(block, Table) and not block.folded:
            table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
            for index, column in enumerate(block.columns):
                table.add_column(_plain(column), justify="right" if index in block.numeric else "left", overflow="fold")
            for row in block.rows:
                table.add_row(*map(_plain, row))
            console.print()
            if block.title:
                console.print(_plain(block.title, "italic"))
            console.print(table)
            console.print()


def to_markdown(blocks: Iterable[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Heading):
            parts.append(f"## {_escaped(block.text)}")
        elif isinstance(block, Paragraph):
            parts.append(("> **Warning:** " if block.warning else "") + _escaped(block.text))
        elif isinstance(block, Table) and not block.folded:
            rule = ["--:" if index in block.numeric else "---" for index in range(len(block.columns))]
            lines = [map(_escaped, block.columns), rule, *(map(_escaped, row) for row in block.rows)]
            if block.title:
                parts.append(f"### {_escaped(block.title)}")
            parts.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
    return "\n\n".join(parts) + "\n"


def _plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _escaped(text: str) -> str:
    # An underscore inside a word, as in arc_easy, is no markup.
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", printable(text))
