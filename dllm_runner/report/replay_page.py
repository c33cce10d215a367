"""A page that replays how a few prompts were answered."""

from pathlib import Path

from dllm_runner.answers import Answer
from dllm_runner.report.pages import write_page
from dllm_runner.report.sample_data import ENDINGS, pack, shown_trace


def write_replay(path: Path, prompts: list[str], answers: list[Answer]) -> None:
    """One answer for each prompt. The page needs no network."""
    replies = [
        {
            "prompt": prompt,
            "reply": answer.text,
            "ending": ENDINGS.get(answer.finish_reason),
            "passes": answer.cost.forward_passes + answer.cost.shared_passes,
            "trace": shown_trace(answer.to_dict()["trace"]),
        }
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    scripts = ("elements.js", "replay.js", "replies.js")
    write_page(path, "page.html", scripts=scripts, title="Replay", blocks=(), body="replies.html", data=pack(replies))
