"""Fills a template and writes it as one file that needs no network."""

import base64
import hashlib
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from dllm_runner.atomic import replacing

_TEMPLATES = Path(__file__).with_name("templates")


def write_page(path: Path, template: str, *, scripts: tuple[str, ...] = (), **content: Any) -> None:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    script = "\n".join((_TEMPLATES / name).read_text("utf-8") for name in scripts)
    # The page's security policy names this digest, so that no other script can run in it.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    pieces = environment.get_template(template).generate(script=Markup(script), script_digest=digest, **content)
    with replacing(path) as file:
        file.writelines(pieces)
