import shutil
import threading

import pytest
from lm_eval.api.instance import Instance

from dllm_runner import DiffusionLM, evaluate
from dllm_runner.cli.main import main
from dllm_runner.diffusion.likelihood import Span
from dllm_runner.diffusion.sampling import Sampling
from dllm_runner.engine.requests import Generation, Likelihood
from dllm_runner.errors import UserError
from dllm_runner.families import FAMILIES
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.loading import Loader
from dllm_runner.options import Options
from dllm_runner.run.log import RunLog
from dllm_runner.run.plan import make_plan
from dllm_runner.tasks.prompts.prompt_guard import guarded_renderer, request_warnings
from tests import tiny


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_prompt_is_never_wrapped_twice(family):
    render = guarded_renderer(open_checkpoint(Options(model=tiny.model(family))), Options())
    once = render([{"role": "user", "content": "Fill in the [Answer] for <b>."}])
    with pytest.raises(UserError, match="wrapped twice"):
        render([{"role": "user", "content": once}])


def test_a_task_with_turn_markers_runs_only_without_the_template(tmp_path):
    marked = "<|im_start|>user\n{{question}}<|im_end|>\n<|im_start|>assistant\n"
    arguments = tiny.model("dream"), tiny.changed_task(tmp_path, "toy_add_chat", doc_to_text=marked)
    with pytest.raises(UserError, match="wrapped twice"):
        evaluate(*arguments, limit=1, apply_chat_template=True)
    assert evaluate(*arguments, limit=1)["status"] == "complete"


@pytest.fixture
def warnings_of(bubblewrap, data_dir):
    def plan(model, tasks, **options):
        log = RunLog([], fail_on_error=True)
        options |= {"data_dir": data_dir, "allow_code_execution": True, "max_new_tokens": 8, "limit": 1}
        options["num_fewshot"] = 0  # The small sets test on their training rows, which draws a warning of its own.
        make_plan(Options(model=model, tasks=tasks, **options), log, threading.Event())
        return [warning for warning in log.warnings if "were cut" not in warning]

    return plan


def generation(prompt=10, canvas=32, temperature=0.0):
    sampling = Sampling(max_new_tokens=canvas, steps=canvas, block_length=canvas, temperature=temperature)
    return Generation(prompt=(1,) * prompt, sampling=sampling)


def likelihood(prompt=10):
    return Likelihood(spans=(Span((1,) * prompt, (2,), ()),), mc_num=1)


@pytest.mark.parametrize(
    ("family", "name", "task", "asked", "expected"),
    [
        ("llada", "x-Instruct", "gsm8k", generation(), None),
        ("llada", "x-Instruct", "mmlu_virology", likelihood(), "use mmlu_letter"),
        ("llada", "LLaDA-1.5", "hellaswag", likelihood(), "use hellaswag_letter"),
        ("llada", "x-Instruct", "gpqa_main_n_shot", likelihood(), "use gpqa_diamond_generative"),
        ("dream", "x-Instruct", "gpqa_main_n_shot", likelihood(), None),
        ("llada", "x-Instruct", "mmlu_virology_letter", generation(), None),
        ("llada", "x-Base", "mmlu_virology", likelihood(), None),
        ("dream", "x-Base", "aime24", generation(canvas=32768), "Lower --max-new-tokens"),
        ("dream", "x-Base", "bbh", generation(prompt=2016), None),
        ("dream", "x-Base", "bbh", generation(prompt=2017), "2,049 tokens"),
        ("dream", "x-Base", "race", likelihood(prompt=3000), "--max-length 2048"),
    ],
)
def test_requests_that_depart_from_the_authors_get_a_warning(family, name, task, asked, expected):
    warnings = request_warnings(task, [asked], FAMILIES[family], is_chat="Base" not in name)
    assert [expected in warning for warning in warnings] == ([True] if expected else [])


def test_one_system_instruction_for_several_tasks_gets_a_warning(warnings_of):
    tasks = [tiny.task("toy_add"), tiny.task("toy_place")]
    assert warnings_of(tiny.model("llada"), tasks[:1], system_instruction="Be brief.") == []
    assert "IFEval" in warnings_of(tiny.model("llada"), tasks, system_instruction="Be brief.")[0]


def test_a_dry_run_shows_the_input_and_the_cost_and_touches_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.delattr(Loader, "load")
    words = ["--tasks", f"{tiny.task('toy_add')},{tiny.task('toy_colour_word')}", "--limit", "2", "--steps", "8"]
    assert main(["run", "--model", tiny.model("bert"), *words, "--output", str(tmp_path / "run"), "--dry-run"]) == 0
    printed = capsys.readouterr().out
    question = tiny.read_lines(tiny.TINY / "tasks/add.jsonl")[0]["question"]
    assert f"\n[CLS]Q: {question}\nA:[[32 masks]][SEP]\n" in printed
    assert "[[scored: " in printed
    assert "toy_add: 2 documents, 2 requests, at most 16 forward passes" in printed
    assert not (tmp_path / "run").exists()


def test_lm_evals_own_requests_get_the_warnings_too(tmp_path, caplog):
    lm = DiffusionLM(str(shutil.copytree(tiny.model("dream"), tmp_path / "x-Instruct")), show_progress=False)
    lm.generate_until([Instance("generate_until", {}, (text, {"max_gen_toks": 2}), 0) for text in ("Q: 1", "Q: 2")])
    assert caplog.text.count("At temperature 0") == 1
