import csv
import json
import shutil
import subprocess

import pytest

from dllm_runner.cli.main import main
from dllm_runner.report.latex import escaped
from dllm_runner.report.paper_table import build_table


def right(count, documents=100):
    return [1] * count + [0] * (documents - count)


@pytest.fixture
def table(capsys):
    def printed(*words, form="markdown"):
        status = main(["table", *map(str, words), "--format", form])
        out, error = capsys.readouterr()
        return error if status else out

    return printed


@pytest.fixture
def seeded(make_run):
    def make(name, seed, count, model="model", **settings):
        return make_run(name, {"t": right(count)}, settings={"t": {"seed": seed, **settings}}, model={"name": model})

    return make


def test_the_best_is_bold_and_those_within_its_noise_are_marked(make_run, table):
    counts = {"base": (30, 50), "near": (57, 50), "tuned": (60, 20)}
    text = table(*(make_run(name, {"a": right(a), "b": right(b)}) for name, (a, b) in counts.items()), "--mean")
    assert text.splitlines()[:5] == [
        "| Run | a | b | Mean |",
        "| --- | --- | --- | --- |",
        "| base | 30.0 (21.9, 39.6) | **50.0** (40.4, 59.6) | 40.0 (33.7, 46.8) |",
        "| near | 57.0† (47.2, 66.3) | **50.0** (40.4, 59.6) | **53.5** (46.6, 60.2) |",
        "| tuned | **60.0** (50.2, 69.1) | 20.0 (13.3, 28.9) | 40.0 (34.1, 46.3) |",
    ]


def test_a_perplexity_is_best_when_lowest_and_stays_out_of_the_mean(make_run, table):
    def run(name, loss):
        scores = {"quiz": {"acc,none": 0.5}, "text": {"perplexity,none": loss}}
        return make_run(name, {"quiz": [1, 0]}, results=scores, higher_is_better={"text": {"perplexity": False}})

    text = table(run("a", 12.5), run("b", 9.25), "--mean")
    assert "| b | **50.0** | **9.25** | **50.0** |" in text and "Mean: of quiz," in text


def test_runs_that_differ_only_in_seed_become_a_mean_and_a_deviation(seeded, table):
    runs = [seeded(f"tuned-seed{seed}", seed, count) for seed, count in enumerate((40, 50, 60))]
    runs += [seeded("other", 3, 10, model="another"), seeded("slow", 4, 10, steps=8), seeded("again", 0, 40)]
    rows = list(csv.DictReader(table(*runs, form="csv").splitlines()))
    assert [(row["run"], row["t"], row["t deviation"], row["t runs"]) for row in rows] == [
        ("tuned", "50.0", "10.0", "3"),
        *((name, score, "", "") for name, score in {"other": "10.0", "slow": "10.0", "again": "40.0"}.items()),
    ]
    assert "| Ours | **50.0** ± 10.0 |" in table(*runs[:4], "--names", "Ours,Theirs")


def test_runs_of_one_name_share_a_row_and_their_spread_counts_as_noise(seeded, make_run, table):
    runs = [seeded(f"run{count}", 0, count, model=str(count)) for count in (40, 80, 30, 60)]
    text = table(*runs, make_run("more", {"u": right(5)}), "--names", "A", "A", "B", "B", "A", "--no-intervals")
    assert "| A | **60.0** ± 28.3 <sup>a</sup> | 5.0 |\n| B | 45.0† ± 21.2 <sup>a</sup> | - |" in text
    assert "<sup>a</sup> A mean over runs that do not differ in the seed option alone." in text


def test_partial_approximate_and_unlike_scores_carry_a_footnote(make_run, table):
    runs = [
        make_run("whole", {"t": right(2, 4)}, settings={"t": {"num_fewshot": 0, "threshold": None}}),
        make_run("part", {"t": [1, None, None, None]}, settings={"t": {"num_fewshot": 0, "new_switch": False}}),
        make_run("fast", {"t": right(2, 4)}, settings={"t": {"num_fewshot": 5, "threshold": 0.9, "exact": False}}),
        make_run(
            "else", {"t": right(2, 4)}, settings={"t": {"num_fewshot": 0}}, sample=lambda _: {"doc": {"question": "?"}}
        ),
    ]
    lines = table(*runs, "--no-intervals", form="text").splitlines()
    assert [line.partition("[")[2] for line in lines[2:6]] == ["", "a]", "b,c]", "d]"]
    assert lines[-4:] == [
        "[a] Partial: 1 of 4 documents.",
        "[b] Approximate decoding.",
        "[c] Unlike whole: num_fewshot 5, not 0; threshold 0.9, not off.",
        "[d] Unlike whole: other documents.",
    ]


def test_a_column_never_mixes_metrics(make_run, table):
    both = {"t": {"acc,none": 0.5, "acc_norm,none": 0.75}}
    runs = make_run("a", {"t": [1, 0]}, results=both), make_run("b", {"t": [1]}, metric="acc_norm,none")
    assert "t: acc_norm (%)." in table(*runs)
    assert "| Run | Plain |\n| --- | --- |\n| a | 50.0 |\n| b | - |" in table(*runs, "--tasks", "t:acc=Plain")


def test_the_published_row_is_shown_and_not_ranked(make_run, table, tmp_path):
    recipe = {"name": "papers/theirs.yaml", "scores": {"t": {"metric": "acc,none", "published": 0.913}}}
    runs = make_run("a", {"t": right(60)}, recipe=recipe), make_run("b", {"t": right(10)}, recipe=recipe)
    assert "| a | **60.0** |\n| b | 10.0 |\n| Published (theirs) | 91.3 |" in table(*runs, "--no-intervals")
    assert "Published" not in table(*runs, "--recipe", "off")
    (tmp_path / "mine.yaml").write_text("tasks:\n  t: {primary_metric: acc, published: 32.4}\n")
    assert "| Published (mine) | 32.4 |" in table(*runs, "--recipe", tmp_path / "mine.yaml")


def test_a_run_that_departs_from_its_recipe_says_so(make_run, table):
    entry = {"metric": "acc,none", "published": 0.9, "deviations": ["steps is 8, not 128."]}
    run = make_run("a", {"t": right(60)}, recipe={"name": "theirs", "scores": {"t": entry}})
    assert "<sup>a</sup> Unlike its recipe: steps is 8, not 128." in table(run)


def test_costs_are_per_request_and_unknown_passes_are_left_empty(make_run, table):
    def run(name, passes):
        cost = {"forward_passes": passes, "shared_passes": 0, "reply_tokens": 64, "seconds": 3, "tokens_per_forward": 1}
        return make_run(name, {"t": [1, 0]}, cost={"t": cost})

    rows = csv.DictReader(table(run("ours", 32), run("served", 0), "--cost", form="csv").splitlines())
    assert [[row[f"t {name}"] for name in ("Passes", "TPF", "Seconds")] for row in rows] == [
        ["16.0", "2.00", "1.5"],
        ["", "", "1.5"],
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--names", "x", "y"], "needs one for each of the 1 rows (a)"),
        (["--tasks", "quizz"], "Did you mean"),
        (["--tasks", "quiz:f1"], "Choose from: acc,none"),
        (["--recipe", "llada-1.5"], "no published score for these tasks"),
    ],
)
def test_a_mistake_is_refused_with_its_remedy(make_run, table, words, message):
    assert message in table(make_run("a", {"quiz": [1]}), *words)


def test_a_name_stays_text_in_markdown_and_in_a_spreadsheet(make_run, table):
    run = make_run("a", {"t": [1]})
    assert r"| a\|b \<i\> |" in table(run, "--names", "a|b <i>")
    assert "\n'=1+1," in table(run, "--names", "=1+1", form="csv")


def test_a_wide_latex_table_has_its_intervals_beneath_its_scores(make_run, table):
    recipe = {"name": "theirs", "scores": {"a": {"metric": "acc,none", "published": 0.9}}}
    run = make_run("run", dict.fromkeys("abcde", right(50)), recipe=recipe)
    assert r"run & 50.0 {\scriptsize(40.4, 59.6)} \\" in table(run, "--tasks", "a", form="latex")
    scores, intervals, rule, published = table(run, form="latex").splitlines()[7:11]
    assert scores.startswith("run & 50.0 & 50.0") and intervals.startswith(r" & {\scriptsize(40.4, 59.6)} &")
    assert (rule, published) == (r"\midrule", r"Published (theirs) & 90.0 & -- & -- & -- & -- \\")


def test_the_latex_compiles_whatever_the_names(seeded, make_run, table, tmp_path):
    if not shutil.which("pdflatex") or not subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).stdout:
        pytest.skip("needs pdfLaTeX with booktabs: texlive-latex-recommended")
    names = ["[1] 50% of a_b & #2 {x} $y$", r"*\z ~^ <|> --fast", "Größe α=0.5 中文 🙂"]
    runs = [seeded("a", 0, 50), seeded("b", 1, 52), seeded("c", 0, 49, model="c", until=["\n\n", "$_%"])]
    runs.append(make_run("d", {"t": [1, None], "u_v": [-1.5, -2]}))
    body = table(*runs, "--names", *names, "--mean", "--cost", form="latex")
    assert all(part in body for part in (r"\toprule", r"\textbf{", r"{[}1{]} 50\% of a\_b \& \#2 \{x\} \$y\$ &"))
    alphabets = " ".join(escaped(chr(point)) for point in range(0x500))
    document = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}{alphabets}\end{{document}}"
    (tmp_path / "paper.tex").write_text(document, encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("model", "options", "note"),
    [
        ({"backend_args": {"top_p": 0.5}}, {}, "backend_args.top_p 0.5, not 0.9"),
        ({"backend_args": {"top_p": 0.9, "steps": 8}}, {}, "backend_args.steps 8, not off"),
        ({"backend_args": {"top_p": 0.9, "add_bos_token": False}}, {}, "backend_args.add_bos_token false, not off"),
        ({"backend": "vllm"}, {}, "backend vllm, not hf"),
        ({}, {"answer_column": "second"}, "answer_column second, not off"),
        ({}, {"batch_size": 4, "output": "elsewhere", "backend_args": {"top_p": 0.9, "timeout": 5}}, None),
    ],
)
def test_runs_that_differ_in_more_than_their_seed_are_not_averaged(make_run, model, options, note):
    def run(seed, model, options):
        model = {"name": "model", "backend": "hf", "backend_args": {"top_p": 0.9}} | model
        settings = {"quiz": {"seed": seed}}
        return make_run(f"run{seed}", {"quiz": [1, 0] * 20}, model=model, settings=settings, options=options)

    rows = build_table([run(1, {}, {}), run(2, model, options)]).rows
    notes = [cell.notes for row in rows for cell in row.cells.values()]
    assert notes == ([[], [f"Unlike run1: {note}."]] if note else [[]])


def test_a_curves_folder_stands_for_the_runs_on_the_curve(make_run, tmp_path):
    for name in ("base", "checkpoint-5", "checkpoint-9"):
        make_run(f"curve/{name}", {"t": [1]}, model={"name": name})
    runs = [{"step": 0, "folder": "base"}, {"step": 9, "folder": "checkpoint-9"}]
    summary = {"format_version": 1, "runs": [run | {"status": "complete"} for run in runs]}
    (tmp_path / "curve/curve.json").write_text(json.dumps(summary))
    assert [row.name for row in build_table(tmp_path / "curve").rows] == ["base", "checkpoint-9"]
