"""Each kind of file that a user saves goes through the same reading, and the same limits."""

import pytest

from dllm_runner import UserError, evaluate
from dllm_runner.options import Options
from dllm_runner.options.recipes.reading import load_recipe, recipe_text
from dllm_runner.tasks.catalog.selection import select
from dllm_runner.tasks.tables.task import read_documents
from tests import tiny

BOMBS = {
    "aliases": "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
    "merges": "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)),
    "depth": f"a0: {'[' * 600}{']' * 600}",
}


def test_the_results_name_each_file_that_was_read_as_windows_1252(tmp_path):
    files = {"quiz.csv": "question,answer\nCafé?,oui", "recipe.yaml": "description: crème", "history.csv": "thé,b"}
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="cp1252")
    table, recipe, history = (str(tmp_path / name) for name in files)
    results = evaluate(
        tiny.model("llada"), table, recipe=recipe, history_csv=history, max_new_tokens=2, show_progress=False
    )
    for name, sample in zip(files, ("Café", "crème", "thé"), strict=True):
        assert any(f"{name} was read as Windows-1252" in text and sample in text for text in results["warnings"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "recipe.yaml").write_bytes("description: crème\r\n".encode(encoding))
    assert (load_recipe(str(path)).description, recipe_text(str(path))) == ("crème", "description: crème\n")


@pytest.mark.parametrize("kind", BOMBS)
def test_yaml_that_would_grow_huge_is_refused_as_a_recipe_and_as_a_task(tmp_path, kind):
    (path := tmp_path / "huge.yaml").write_text(f"task: huge\n{BOMBS[kind]}")
    message = r"huge\.yaml: (it is larger than 4 MiB|values are nested)"
    with pytest.raises(UserError, match=message):
        load_recipe(str(path))
    with pytest.raises(UserError, match=message):
        select([str(path)], ())
    assert list(select(["humaneval_fim"], [str(tmp_path)]).tasks) == ["humaneval_fim"]  # It only lies in the folder.


@pytest.mark.parametrize("depth", [600, 50_000])
def test_deep_json_within_a_cell_is_text(tmp_path, depth):
    cell = '[{"a": ' + "[" * depth + "]" * depth + "}]"
    (path := tmp_path / "quiz.tsv").write_text(f"question\tanswer\tchoices\nx\tA\t{cell}\n")
    with pytest.raises(UserError, match="row 2: cannot find two different choices"):
        read_documents(path, Options(), print)
