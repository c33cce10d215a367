"""Holding a run against the one that a release stored."""

import json
from pathlib import Path

import pytest

from tests.tiny import read_lines


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def released_part(new, old):
    """`new` without the keys that were added to it, or to a mapping in it."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: released_part(new[key], old[key]) for key in old}
    return new


def assert_same_run(folder, released):
    """Later releases may add keys."""
    for sample, old in zip(read_lines(folder / "samples.jsonl"), read_lines(released / "samples.jsonl"), strict=True):
        assert released_part(sample, old) == old | {"replies": pytest.approx(old["replies"], abs=1e-3)}
    results, old = read_json(folder / "results.json"), read_json(released / "results.json")
    assert results.keys() >= old.keys()
    for task, scores in old["results"].items():
        assert {key: results["results"][task][key] for key in scores} == pytest.approx(scores)


def assert_only_added_to(journal, before):
    """The journal has grown, and no request is answered in it twice."""
    keys = [line["key"] for line in read_lines(journal) if "key" in line]
    assert journal.read_bytes().startswith(before)
    assert len(keys) == len(set(keys)) > before.count(b'"key"') > 0
