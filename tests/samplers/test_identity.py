"""Which code and files a user's sampler gets, and which of them identify it."""

import importlib
import io
import json
import linecache
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from dllm_runner import UserError, generate
from dllm_runner.options import Options
from dllm_runner.samplers.loading import load_sampler, pack_function, recall_sampler, unpack_function
from tests import tiny


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    return f"{folder / 'mine.py'}:word"


def call(sampler):
    with sampler.running():
        return sampler.function(None)


def digest_of(function):
    return load_sampler(Options(sampler=function).sampler).digest


@pytest.fixture(autouse=True)
def program(tmp_path, monkeypatch):
    """The folder of a program that runs samplers. What a test imports from there is forgotten afterwards."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


IMPORTS = {
    "at the top": "import settings\ndef word(step): return settings.WORD",
    "in the function": "def word(step):\n    from settings import WORD\n    return WORD",
    "by name": "import importlib\ndef word(step): return importlib.import_module('settings').WORD",
    "through a package": "def word(step):\n    from parts import inner\n    return inner.word()",
    "from another folder": (
        "import pathlib, sys\nsys.path.insert(0, str(pathlib.Path(__file__).parents[1] / 'common'))\n"
        "def word(step):\n    import shared_settings\n    return shared_settings.WORD"
    ),
}


@pytest.mark.parametrize("how", IMPORTS)
def test_each_sampler_and_the_program_keep_their_own_modules(tmp_path, how):
    write(tmp_path, settings="WORD = 'program'")
    programs, path, values = importlib.import_module("settings"), list(sys.path), []
    for word in ("slow", "fast"):
        values.append(write(tmp_path / word / "code", mine=IMPORTS[how], settings=f"WORD = {word!r}"))
        write(tmp_path / word / "code" / "parts", inner="def word():\n    import settings\n    return settings.WORD")
        write(tmp_path / word / "common", shared_settings=f"WORD = {word!r}")
    digests = [load_sampler(value).digest for value in values]
    assert [call(recall_sampler(*pair)) for pair in zip(values * 2, digests * 2, strict=True)] == ["slow", "fast"] * 2
    assert sys.modules["settings"] is programs and sys.path == path and "parts" not in sys.modules


def test_a_module_from_another_folder_is_part_of_the_digest(tmp_path):
    value, found = write(tmp_path / "code", mine=IMPORTS["from another folder"]), []
    for word in (1, 2):
        write(tmp_path / "common", shared_settings=f"WORD = {word}")
        found += [(sampler := load_sampler(value)).digest, call(sampler)]
    assert found[1::2] == [1, 2] and found[0] != found[2]


READERS = {
    "head.pt": (lambda n, path: torch.save(torch.tensor(n), path), "import torch", "torch.load(PATH)"),
    "head.npy": (lambda n, path: np.save(path, n), "import numpy", "numpy.load(PATH)"),
    "head.json": (lambda n, path: path.write_text(json.dumps(n)), "import json", "json.loads(PATH.read_text())"),
    "head.py": (lambda n, path: path.write_text(f"N = {n}"), "", "__import__('head').N"),
    "head.safetensors": (
        lambda n, path: save_file({"n": torch.tensor(n)}, path),
        "from safetensors.torch import load_file",
        "load_file(str(PATH))['n']",
    ),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("when", ["N = READ\ndef word(step): return N", "@cache\ndef word(step): return READ"])
def test_a_retrained_file_is_read_again_and_outdates_the_answers(tmp_path, name, when):
    save, imports, read = READERS[name]
    header = (
        f"import pathlib\nfrom functools import cache\n{imports}\nPATH = pathlib.Path(__file__).with_name({name!r})"
    )
    value = write(tmp_path / "code", mine=f"{header}\n{when.replace('READ', f'int({read})')}")
    save(1, tmp_path / "code" / name)
    first = load_sampler(value)
    assert call(first) == 1
    saved = [first.file_digests()]
    assert load_sampler(value).digest == first.digest
    load_sampler(value).refuse_changed_files(saved, tmp_path)

    save(2, tmp_path / "code" / name)
    second = load_sampler(value)
    assert call(second) == 2
    with pytest.raises(UserError, match=f"read .*{name}, and that file has changed"):
        second.refuse_changed_files(saved, tmp_path)
    if when.startswith("N") and name != "head.py":
        assert second.digest != first.digest


def test_what_a_sampler_writes_and_what_libraries_read_are_no_inputs(tmp_path):
    (tmp_path / "cache.txt").touch()
    write(tmp_path / "site-packages", some_library=f"open({str(tmp_path / 'cache.txt')!r}).close()")
    sys.path.append(str(tmp_path / "site-packages"))
    source = (
        "import os, pathlib, some_library\nLOG = pathlib.Path(__file__).with_name('log.txt')\n"
        "def word(step):\n    LOG.write_text('x')\n    pathlib.Path(os.__file__).read_text()\n"
        "    return LOG.read_text()"
    )
    sampler = load_sampler(write(tmp_path / "code", mine=source))
    assert (call(sampler), sampler.file_digests()) == ("x", None)
    del sys.modules["some_library"]


def test_a_function_is_identified_by_the_weights_that_its_modules_loaded(tmp_path):
    write(
        tmp_path,
        heads=f"import torch\nHEAD = torch.load({str(tmp_path / 'head.pt')!r})\ndef best(): return [HEAD for _ in 'x']",
        mine="import heads\ndef word(step): return heads.best()",
    )
    digests = []
    for weight in (1, 1, 2):
        torch.save(torch.tensor(weight), tmp_path / "head.pt")
        importlib.reload(importlib.import_module("heads"))
        digests.append(digest_of(importlib.import_module("mine").word))
    assert digests[0] == digests[1] != digests[2]


def typed(source, place, monkeypatch):
    """`word`, as Python defines it on standard input, after -c or in a notebook's cell."""
    main = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    if place == "<stdin>":
        main.__file__ = place
    if place == "<cell>":
        monkeypatch.setitem(linecache.cache, place, (len(source), None, io.StringIO(source).readlines(), place))
    exec(compile(source, place, "exec"), vars(main))
    return main.word


@pytest.mark.parametrize("place", ["<stdin>", "<string>", "<cell>"])
@pytest.mark.parametrize(
    "source",
    [
        "def word(step): return step.tokens * 0 + WORD\n",
        "def helper(): return WORD\nword = lambda step: step.tokens * 0 + helper()\n",
        "class Word:\n    def __call__(self, step): return step.tokens * 0 + WORD\nword = Word()\n",
    ],
    ids=["function", "lambda", "object"],
)
def test_a_sampler_without_a_file_works(place, source, monkeypatch):
    digests = [digest_of(typed(source.replace("WORD", word), place, monkeypatch)) for word in ("310", "361", "361")]
    assert digests[0] != digests[1] == digests[2]
    word = sys.modules["__main__"].word
    assert generate(model=tiny.model("llada"), prompts="Q:", max_new_tokens=2, sampler=word) == [" pig pig"]
    unpack_function(pack_function(value := Options(sampler=word).sampler))
    assert recall_sampler(value, digests[2]).function is not word  # As a replica has it.


def test_a_notebooks_sampler_is_identified_by_the_modules_that_it_uses(tmp_path, monkeypatch):
    digests = set()
    for body in ("return 1", "return 2"):
        write(tmp_path, helpers=f"def best(): {body}")
        digests.add(digest_of(typed("import helpers\ndef word(step): return helpers.best()\n", "<cell>", monkeypatch)))
    assert len(digests) == 2
