"""Holding a run against the one that a release stored."""

import json
from itertools import compress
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
    """Later releases may add keys. An estimated likelihood has other draws now, so only its winner is held."""
    for sample, old in zip(read_lines(folder / "samples.jsonl"), read_lines(released / "samples.jsonl"), strict=True):
        exact = [reason != "estimated" for reason in old["finish_reasons"]]
        sample["replies"], old["replies"] = (list(compress(line["replies"], exact)) for line in (sample, old))
        assert released_part(sample, old) == old | {"replies": pytest.approx(old["replies"], abs=1e-3)}
    results, old = read_json(folder / "results.json"), read_json(released / "results.json")
    assert results.keys() >= old.keys()
    for task, scores in old["results"].items():
        assert {key: results["results"][task][key] for key in scores} == pytest.approx(scores)


def assert_only_added_to(journal, before):
    """The journal has grown, and no reply is made twice. Likelihoods are, since their algorithm has changed."""
    lines = [line for line in read_lines(journal) if "key" in line]
    keys = [line["key"] for line in lines if "text" in line["answer"]]
    assert journal.read_bytes().startswith(before)
    assert len(keys) == len(set(keys))
    assert len({line["key"] for line in lines}) > before.count(b'"key"') > 0
