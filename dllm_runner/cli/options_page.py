"""Prints docs/options.md: python -m dllm_runner.cli.options_page"""

from dllm_runner.cli.flags import flag_of
from dllm_runner.options import SPECS

_INTRODUCTION = """# Options

`make generated` writes this page from `dllm_runner/options/__init__.py`.

An option has one name everywhere: `--max-new-tokens 64` on the command line (underscores work too), and
`max_new_tokens=64` in Python. Transformer Lab's forms have a field for the common options, and take the others as
`name=value` under More options. A switch takes no value, and has a `--no-` form.

What you set beats the recipe, which beats [what the model needs](prompts.md), which beats the task, which beats the
default. `off` cancels a value that the recipe sets or that was chosen for the model, as in `--limit off`. So does a
default that is spelled out, as in `--dtype auto`.

`name=value` pairs are separated by spaces or commas, as in `--sampler-args count=4,order=left`. Put quotes around a
value that holds something like another pair. A value in JSON needs none.

| Exit status | Meaning |
|---|---|
| 0 | Done |
| 2 | Something that you can fix; the message says how |
| 1 | Any other failure, a failed task included |
| 130 | Stopped |
"""


def options_page() -> str:
    lines = [_INTRODUCTION.rstrip()]
    for section in dict.fromkeys(spec.section for spec in SPECS.values()):
        lines += ["", f"## {section}", "", "| Flag | Meaning | Default | Values |", "|---|---|---|---|"]
        lines += [
            f"| `{flag_of(name)}` | {spec.help} | {spec.default_in_words} | {spec.range} |"
            for name, spec in SPECS.items()
            if spec.section == section
        ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(options_page(), end="")
