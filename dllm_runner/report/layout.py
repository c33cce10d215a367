"""A report as a list of elements, which can be shown in a terminal, in a log, as Markdown or as a page."""

import base64
import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from rich.console import Console
from rich.text import Text

from dllm_runner.atomic import replacing
from dllm_runner.report.plain_text import ignoring_closed_pipe, printable
from dllm_runner.report.tables import Table, Texts, as_markdown, for_rich, markdown_escaped

_TEMPLATES = Path(__file__).with_name("templates")
_ENVIRONMENT = Environment(
    loader=FileSystemLoader(_TEMPLATES), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_ENVIRONMENT.filters["kind"] = lambda element: type(element).__name__
_PIPE_WIDTH = 160


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str
    warning: bool = False
    colour: str = ""  # Only a terminal uses it.

    def __str__(self) -> str:
        return f"Warning: {self.text}" if self.warning else self.text


@dataclass(frozen=True)
class Plot:
    """Only a page shows a plot."""

    url: str
    description: str
    name: str  # Names its files, if it is saved.
    figure: Any  # Matplotlib's figure. A plot that cannot be saved for print has None.
    data: Sequence[dict[str, Any]]  # The points that it draws, on the scale of results.json.


Element = Heading | Paragraph | Table | Plot | Texts


def print_elements(elements: Iterable[Element]) -> None:
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    with console.capture() as captured:  # rich would end the process at a closed pipe.
        draw(elements, console)
    with ignoring_closed_pipe(sys.stdout):
        print(captured.get(), end="", flush=True)


def draw(elements: Iterable[Element], console: Console) -> None:
    def line(text: str, style: str = "") -> None:
        console.print(Text(printable(text), style), soft_wrap=True)

    for element in elements:
        match element:
            case Heading(text):
                line("")
                line(text, "bold")
            case Paragraph():
                line(str(element), "yellow" if element.warning else element.colour)
            case Table(folded=False):
                if element.title:
                    line(element.title, "italic")
                console.print(for_rich(element, with_margin=True))
            case Texts(title, texts):
                line(title, "italic")
                for label, whole in texts:
                    line(f"  {label}:", "bold")
                    for part in whole.split("\n"):
                        line(f"    {part}")


def to_lines(elements: Iterable[Element]) -> Iterator[str]:
    """For a log, where a table is shown as its `log_lines`."""
    for element in elements:
        if isinstance(element, Heading | Paragraph):
            yield printable(element.text if isinstance(element, Heading) else str(element))
        elif isinstance(element, Table):
            yield from map(printable, element.log_lines)


def to_markdown(elements: Iterable[Element]) -> str:
    parts = []
    for element in elements:
        match element:
            case Heading(text):
                parts.append(f"## {markdown_escaped(text)}")
            case Paragraph(text, is_warning):
                parts.append(("> **Warning:** " if is_warning else "") + markdown_escaped(text))
            case Table(folded=False):
                if element.title:
                    parts.append(f"### {markdown_escaped(element.title)}")
                parts.append(as_markdown(element).rstrip())
            case Texts(title, texts):
                parts.append(f"#### {markdown_escaped(title)}")
                for label, whole in texts:
                    indented = "\n".join(f"    {printable(line)}" for line in whole.split("\n"))
                    parts += [f"**{markdown_escaped(label)}**", indented]
    return "\n\n".join(parts) + "\n"


def write_page(
    path: Path, title: str, elements: Iterable[Element], *, scripts: Sequence[str] = (), **content: Any
) -> None:
    """Writes one HTML file that needs no network. `content` may name a `body` template, and holds what that reads."""
    script = "\n".join((_TEMPLATES / name).read_text("utf-8") for name in scripts)
    # The page's security policy names this digest, so that no other script can run in it.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    content |= {"title": title, "elements": elements, "script": Markup(script), "script_digest": digest}
    with replacing(path) as file:
        file.writelines(fill_template("page.html", **content))


def fill_template(name: str, **content: Any) -> Iterator[str]:
    """Yields the text in pieces. Every value is escaped."""
    return _ENVIRONMENT.get_template(name).generate(content)


def svg_url(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
