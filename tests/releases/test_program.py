"""A program written against release 69ce046, which uses every name that its manual documents.

It imports nothing else of the project, and passes on that release. Add to it, but change nothing that is here.
"""

import csv
import importlib
import json
import runpy
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import pytest
import transformers
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from dllm_runner import DiffusionLM, ReplicaError, Stopped, TaskError, UserError, evaluate, events
from dllm_runner.integrations.trainer import EvaluationCallback

TINY = Path(__file__).parents[1] / "tiny-models"
LLADA, BERT, LORA = (str(TINY / name) for name in ("tiny-llada", "tiny-bert", "tiny-llada-lora"))
ADD, COLOUR, CODE = (str(TINY / "tasks" / f"toy_{name}.yaml") for name in ("add", "colour_word", "code"))

# fmt: off
OPTIONS = {
    "model": LLADA, "adaptor": LORA, "revision": "v2", "model_type": "llada", "max_length": 200, "tasks": ADD,
    "recipe": "llada-8b-base", "include_path": "more", "data_dir": "data", "question_column": "prompt",
    "answer_column": "solution", "choice_columns": "first,second", "reversal_pairs": "pairs.csv", "limit": 2,
    "max_samples": 2, "num_fewshot": 1, "apply_chat_template": True, "fewshot_as_multiturn": False,
    "system_instruction": "Be brief.", "chat_template": "chat.jinja", "max_new_tokens": 16, "steps": 8,
    "block_length": 8, "until": "Q:", "temperature": 0.5, "top_p": 0.9, "top_k": 5, "cfg_scale": 0.5,
    "remasking": "topk_margin", "logits_eos_inf": True, "confidence_eos_eot_inf": True, "threshold": 0.9, "factor": 1.5,
    "cache": "prefix", "mc_num": 3, "primary_metric": "acc", "allow_code_execution": True, "sandbox": "subprocess",
    "judge_url": "https://judge.invalid/v1", "judge_model": "judge", "device": "cpu", "dtype": "float32",
    "model_parallel": True, "load_in_4bit": True, "batch_size": 2, "output": "out", "overwrite": True, "seed": 7,
    "fail_on_error": True, "show_progress": False, "history_csv": "history.csv", "tensorboard_dir": "boards",
    "wandb_project": "colours", "training_step": 100,
}
CHOICES = {
    "model_type": "auto llada dream bert", "remasking": "low_confidence entropy topk_margin random",
    "cache": "none prefix dual", "sandbox": "bubblewrap subprocess", "dtype": "auto float32 bfloat16 float16",
}
# fmt: on
SCORE_OPTIONS = """include_path data_dir reversal_pairs question_column answer_column primary_metric
    allow_code_execution sandbox judge_url judge_model output overwrite fail_on_error show_progress"""
RECIPES = """llada-8b-base llada-8b-base-cfg llada-8b-base-512 llada-8b-base-256 llada-8b-instruct llada-1.5
    llada-8b-instruct-blocks dream-7b-base dream-7b-instruct modernbert-base-chat modernbert-large-chat quick
    smollm_round_fast"""
TASKS = """mmlu_letter hellaswag_letter arc_challenge_letter gsm8k_bert humaneval_chat humaneval_dream mbpp_dream
    reversal_forward reversal_backward quiz_choice quiz_short_answer"""


def assert_has(container, names):
    assert set(names.split()) - set(container) == set()


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def flags(options):
    for name, value in options.items():
        flag = name.replace("_", "-")
        yield from [f"--{flag}"] if value is True else [f"--no-{flag}"] if value is False else [f"--{flag}", value]


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `python -m dllm_runner` in an empty folder, checks its exit status, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["dllm-eval", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            runpy.run_module("dllm_runner", run_name="__main__")
        printed = "".join(capsys.readouterr())
        assert ended.value.code == status, printed
        return printed

    return run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run's folder, results and events."""
    folder, heard = tmp_path_factory.mktemp("program"), []
    recipe = folder / "recipe.yaml"
    recipe.write_text("source: a paper\ntasks:\n  toy_add: {published: 50, primary_metric: exact_match}\n")
    options = {"adaptor": LORA, "recipe": recipe, "limit": 2, "history_csv": folder / "history.csv", "training_step": 5}
    results = evaluate(LLADA, [ADD, COLOUR], folder / "run", listeners=[heard.append], **options)
    return folder / "run", results, heard


def test_results(run):
    folder, results, _ = run
    assert results == read_json(folder / "results.json")
    assert_has(
        results,
        """format_version status partial results primary_metrics group_subtasks n-samples higher_is_better versions
        bounds settings cost counts failures warnings model adaptor options recipe environment started seconds""",
    )
    assert (results["status"], results["partial"]) == ("complete", True)
    assert results["primary_metrics"]["toy_add"] == "exact_match,number"
    assert results["n-samples"]["toy_add"] == {"original": 100, "effective": 2}
    assert_has(results["results"]["toy_colour_word"], "acc,none acc_stderr,none")
    assert_has(results["settings"]["toy_add"], "output_type repeats exact max_new_tokens steps num_fewshot")
    assert_has(results["counts"]["toy_add"], "truncated_prompts replies empty cut_off unextractable")
    assert_has(
        results["cost"]["toy_add"],
        "forward_passes shared_passes tokens_fed reply_tokens seconds tokens_per_forward tokens_per_second",
    )
    assert_has(results["model"], "name path family revision digest dtype load_in_4bit max_length")
    assert_has(results["model"], "tokenizer chat_template")
    assert_has(results["adaptor"], "name path base digest")
    assert_has(results["environment"], "replicas")
    assert_has(results["recipe"], "name scores")
    assert_has(results["recipe"]["scores"]["toy_add"], "metric score published gap within_noise deviations source")


def test_the_run_folder(run):
    folder = run[0]
    files = [path.name for path in folder.iterdir()]
    assert_has(files, "journal.jsonl results.json samples.jsonl scores.csv samples.csv report.html recipe.yaml")
    samples = {sample["task"]: sample for sample in read_lines(folder / "samples.jsonl")}
    assert_has(samples["toy_add"], "task doc_id doc prompt target replies extracted metrics finish_reasons keys")
    assert_has(samples["toy_colour_word"], "choices")

    header, *lines = read_lines(folder / "journal.jsonl")
    assert_has(header, "format_version fingerprint")
    assert_has(lines[0], "task settings")
    reply, likelihood = (
        next(line for line in lines if line.get("key") == samples[task]["keys"][0])
        for task in ("toy_add", "toy_colour_word")
    )
    assert_has(reply, "key task doc_id index repeat answer")
    assert_has(reply["answer"], "finish_reason cost text trace")
    assert_has(reply["answer"]["trace"], "tokens pieces steps confidences")
    assert_has(likelihood["answer"], "finish_reason cost loglikelihood is_greedy")

    [row] = csv.DictReader((folder.parent / "history.csv").read_text(encoding="utf-8-sig").splitlines())
    assert_has(row, "started training_step model adaptor status partial evaluation_toy_add")
    assert_has(row, "evaluation_toy_colour_word_acc evaluation_toy_add_exact_match_number")


def test_events(run):
    folder, results, heard = run
    last = {type(event): event for event in heard}
    started, scored, finished = last[events.Started], last[events.Scored], last[events.Finished]
    assert all(isinstance(event, events.Event) for event in heard)
    assert get_args(events.Listener) == ([events.Event], None)
    assert last[events.Note].text
    assert last[events.Warned].text in results["warnings"]
    assert (started.model, started.adaptor, started.documents) == (results["model"], results["adaptor"], 4)
    assert_has(started.settings, "toy_add toy_colour_word")
    assert scored.running_score == results["results"][scored.sample["task"]][scored.metric]
    assert isinstance(scored.progress, events.Progress)
    assert (scored.progress.documents_done, scored.progress.documents) == (4, 4)
    assert_has(dir(scored.progress), "fraction furthest seconds_left")
    assert (finished.results, finished.output) == (results, str(folder))


def test_exceptions(tmp_path):
    with pytest.raises(UserError, match="steps"):
        evaluate(model=LLADA, tasks=ADD, steps=-1)

    cancel = threading.Event()
    cancel.set()
    with pytest.raises(Stopped):
        evaluate(model=LLADA, tasks=ADD, cancel=cancel)

    broken, heard = tmp_path / "broken.yaml", []
    text = Path(ADD).read_text().replace("add.jsonl", str(TINY / "tasks" / "add.jsonl"))
    broken.write_text(text.replace("doc_to_target: answer", "doc_to_target: answr"))
    results = evaluate(model=LLADA, tasks=[broken, COLOUR], limit=1, listeners=[heard.append])
    [failed] = (event for event in heard if isinstance(event, events.TaskFailed))
    assert (results["status"], results["failures"]) == ("failed", {failed.task: failed.message})
    with pytest.raises(TaskError):
        evaluate(model=LLADA, tasks=[broken, COLOUR], limit=1, fail_on_error=True)
    assert issubclass(ReplicaError, RuntimeError)


@pytest.mark.parametrize("name", [name for name in OPTIONS if name != "model"])  # That may be any object.
def test_every_option_is_an_argument_that_is_read(name):
    """An option that was ignored, or that was unknown, would not be refused for its value."""
    with pytest.raises(UserError, match=rf"^{name} must be"):
        evaluate(**{"model": LLADA, "tasks": ADD, "limit": 1, name: object()})


@pytest.mark.parametrize("name", CHOICES)
def test_every_choice_is_offered(name):
    with pytest.raises(UserError, match=f"^{name} must be one of") as refusal:
        evaluate(model=LLADA, tasks=ADD, **{name: "cardboard"})
    assert_has(str(refusal.value).replace(",", "").split(), CHOICES[name])


def test_arguments_reach_the_run():
    names = """max_length num_fewshot apply_chat_template fewshot_as_multiturn system_instruction max_new_tokens steps
        block_length temperature top_p top_k cfg_scale remasking logits_eos_inf confidence_eos_eot_inf cache seed"""
    given = {name: OPTIONS[name] for name in names.split()}
    results = evaluate(LLADA, ADD, limit=1, show_progress=False, **given)
    assert given.items() <= results["settings"]["toy_add"].items()


@pytest.mark.parametrize("name", ["run", "sweep", "demo", "score"])
def test_every_option_is_a_flag(command, name):
    """An unknown flag is refused before a wrong value is."""
    options = {option: OPTIONS[option] for option in SCORE_OPTIONS.split()} if name == "score" else OPTIONS
    words = [name, *["RUN"] * (name == "score"), *flags(options | {"sandbox": "cardboard"})]
    assert "cardboard" in command(*words, status=2)
    assert "cardboard" not in command(*words, "--unheard-of", status=2)


def test_a_live_model_and_the_callback(tmp_path):
    model = transformers.AutoModelForMaskedLM.from_pretrained(BERT).float()
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    results = evaluate(model=model, tokenizer=tokenizer, tasks=[ADD], limit=1)
    assert results["results"]["toy_add"]["exact_match,number"] == 1

    trainer = transformers.Trainer(
        model=model,
        args=transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to="none", disable_tqdm=True),
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer),
        eval_dataset=[{"input_ids": tokenizer("It is blue.").input_ids}],
    )
    trainer.add_callback(EvaluationCallback(ADD, trainer=trainer, tokenizer=tokenizer, limit=1, output=tmp_path))
    assert trainer.evaluate()["eval_toy_add"] == 1
    assert (tmp_path / "step-0" / "results.json").is_file()


@pytest.mark.parametrize("argument", ["model", "pretrained"])
@pytest.mark.slow
def test_diffusion_lm(argument, monkeypatch):
    monkeypatch.chdir(TINY / "tasks")
    manager = TaskManager(include_path=".", include_defaults=False)
    lm = DiffusionLM(**{argument: LLADA}, mc_num=2)
    results = simple_evaluate(lm, tasks=["toy_colour_word"], limit=1, task_manager=manager, bootstrap_iters=0)
    assert results["results"]["toy_colour_word"]["acc,none"] == 1


@pytest.fixture
def integration(monkeypatch):
    """Imports an integration over stand-ins for its framework. `make test-integrations` has the real frameworks."""

    def load(name, framework):
        for module, members in framework.items():
            monkeypatch.setitem(sys.modules, f"{name}.models.{module}", SimpleNamespace(**members))
        monkeypatch.setitem(sys.modules, f"{name}.tasks.prompt_manager", SimpleNamespace(PromptManager=Prompts))
        try:
            return importlib.import_module(f"dllm_runner.integrations.{name}")
        finally:
            sys.modules.pop(f"dllm_runner.integrations.{name}", None)

    return load


class Prompts:
    def __init__(self, *_, **__):
        self.prepare_prompt = lambda doc: doc.query


def test_the_opencompass_model_answers(integration):
    framework = {"base": {"BaseModel": SimpleNamespace}, "base_api": {"APITemplateParser": None}}
    model = integration("opencompass", framework).DiffusionModel(path=LLADA, apply_chat_template=False)
    assert "answer is 5" in model.generate(["Q: What is 2 + 3?\nA:"], max_out_len=32)[0]


def test_the_lighteval_model_answers(integration):
    def response(**given):
        return SimpleNamespace(text=[], output_tokens=[], **given)

    framework = {"abstract_model": {"LightevalModel": object}, "model_output": {"ModelResponse": response}}

    class Model(integration("lighteval", framework).DiffusionModel):
        options = {"apply_chat_template": False}  # noqa: RUF012

    parameters = SimpleNamespace(model_dump=lambda **_: {})
    model = Model(SimpleNamespace(model_name=LLADA, generation_parameters=parameters, system_prompt=None))
    doc = SimpleNamespace(query="Q: What is 2 + 3?\nA:", task_name="add", id="0", images=None)
    vars(doc).update(num_samples=1, generation_size=32, stop_sequences=["\n\n"])
    assert "answer is 5" in model.greedy_until([doc])[0].text[0]


def test_run_demo_and_score(command):
    assert "What is 2 + 3?" in command("run", "--model", LLADA, "--tasks", ADD, "--max_new_tokens", 16, "--dry-run")
    command("demo", "--model", LLADA, "--limit", 1, "--mc-num", 1, "--max-new-tokens", 4, "--output", "demo")
    assert_has(read_json("demo/results.json")["results"], "quiz_choice quiz_short_answer")
    command("score", "demo", "--tasks", "quiz_choice", "--output", "again")
    assert read_json("again/results.json")["scored_from"].endswith("demo")

    Path("replies.jsonl").write_text('{"task_id": "toy/add1", "solution": "def add1(x):\\n    return x + 1\\n"}\n')
    consent = ["--allow-code-execution", "--sandbox", "subprocess"]
    command("score", "--task", CODE, "--replies", "replies.jsonl", *consent, "--output", "code")
    [sample] = read_lines("code/samples.jsonl")
    assert (sample["finish_reasons"], set(sample["metrics"].values())) == (["given"], {1})
    assert_has(sample["details"], "verdicts reasons")
    assert Path("code/evalplus-toy_code.jsonl").is_file()


def test_compare_and_report(command, run):
    command("run", "--model", LLADA, "--tasks", COLOUR, "--limit", 2, "--output", "base")
    compared = json.loads(command("compare", "base", run[0], "--json", "--html", "compared.html"))
    assert_has(compared, "format_version runs comparisons")
    [comparison] = compared["comparisons"]
    assert_has(comparison, "baseline other scores flips settings warnings")
    assert_has(
        comparison["scores"][0],
        "task metric baseline other difference interval verdict method documents gained lost marks headline primary",
    )
    assert_has(comparison["flips"][0], "task doc_id metric change question")
    assert_has(comparison["settings"][0], "name tasks")
    assert "| toy" in command("compare", "base", run[0], "--markdown")
    command("report", "base", "--html", "report.html")
    assert all("toy_colour_word" in Path(page).read_text(encoding="utf-8") for page in ("compared.html", "report.html"))


@pytest.mark.slow
def test_sweep(command):
    grid = ["--vary", "threshold=off,0.9", "--y-max", 100]
    command("sweep", "--model", LLADA, "--tasks", ADD, "--limit", 1, *grid, "--output", "sweep")
    sweep = read_json("sweep/sweep.json")
    assert_has(sweep, "format_version status runs tasks")
    assert_has(sweep["runs"][0], "setting folder status")
    task = sweep["tasks"]["toy_add"]
    assert_has(task, "metric points best fastest_within_noise y_max aup")
    assert_has(task["points"][0], "setting values score interval marks tokens_per_forward seconds verdict gap_interval")
    assert_has(next(iter(task["aup"].values())), "value left_out")
    assert Path("sweep/sweep.html").is_file()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("dllm", f"model={LLADA},max_new_tokens=16"), ("llada_dist", f"model_path={LLADA},gen_length=16,steps=16")],
    ids=["ours", "the authors'"],
)
@pytest.mark.slow
def test_harness(command, tmp_path, monkeypatch, name, arguments):
    monkeypatch.chdir(TINY / "tasks")
    task = ["--include_path", ".", "--tasks", "toy_add", "--limit", 1]
    command("harness", "--model", name, "--model_args", arguments, *task, "--output_path", tmp_path)
    [results] = map(read_json, tmp_path.rglob("results_*.json"))
    assert results["results"]["toy_add"]["exact_match,number"] == 1
    assert_has(results["config"]["dllm_cost"]["toy_add"], "forward_passes exact")


def test_the_commands_that_run_no_model(command):
    assert command("--version")[0].isdigit()
    assert_has(command("recipes").split(), RECIPES)
    assert "gsm8k" in command("recipes", "llada-8b-base")
    assert_has(command("tasks").split(), TASKS)
    assert "toy_add_chat" in command("tasks", "toy_*", "--include-path", TINY / "tasks")
    command("tasks", "--copy", "gsm8k", "mine")
    assert Path("mine/gsm8k.yaml").is_file()
    assert all("max-new-tokens" in command("completion", shell) for shell in ("bash", "zsh"))

    command("install-plugin", "--task", "task")
    assert Path("task/task.yaml").is_file()
    Path("app/src/transformerlab/plugins").mkdir(parents=True)
    command("install-plugin", "--app", "app")
    assert Path("app/src/transformerlab/plugins/dllm_evaluator/index.json").is_file()
