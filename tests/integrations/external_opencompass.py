"""Needs OpenCompass, so run-external.sh runs it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from mmengine.config import Config
from opencompass.utils import build_model_from_cfg

from dllm_runner import UserError
from dllm_runner.integrations.opencompass import DiffusionModel
from tests import tiny

EXAMPLE = Path(__file__).parents[2] / "examples" / "opencompass_llada.py"
DOCUMENTS = 12


def dataset(folder, name, rows, template, inferencer):
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "abbr": name,
        "type": "CustomDataset",
        "path": str(folder / f"{name}.jsonl"),
        "reader_cfg": {"input_columns": [key for key in rows[0] if key != "answer"], "output_column": "answer"},
        "infer_cfg": {
            "prompt_template": {"type": "PromptTemplate", "template": template},
            "retriever": {"type": "ZeroRetriever"},
            "inferencer": inferencer,
        },
        "eval_cfg": {"evaluator": {"type": "AccEvaluator"}},
    }


def model(abbr, family, **options):
    kind = "dllm_runner.integrations.opencompass.DiffusionModel"
    return {"type": kind, "abbr": abbr, "path": tiny.model(family), "batch_size": 5, "device": "cpu", **options}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """One run of OpenCompass's own command."""
    folder = tmp_path_factory.mktemp("opencompass")
    sums = tiny.read_lines(tiny.TINY / "tasks" / "add.jsonl")[:DOCUMENTS]
    generate = {"type": "GenInferencer", "max_out_len": 32, "stopping_criteria": ["\n\n"]}
    plain = dataset(folder, "plain", sums, "Q: {question}\nA:", generate)
    turns = {"round": [{"role": "HUMAN", "prompt": "{question}"}, {"role": "BOT", "prompt": "{answer}"}]}
    chat = dataset(folder, "chat", sums, turns, generate)

    colours = tiny.read_lines(tiny.TINY / "tasks" / "colour.jsonl")
    rows = [{"thing": row["thing"], "answer": row["label"]} for row in colours]
    question = "Q: What colour is the {thing}?\nA: "
    choices = {label: question + choice for label, choice in enumerate(colours[0]["choices"])}
    ppl = dataset(folder, "ppl", rows[:3], choices, {"type": "PPLInferencer"})
    rows = [row | {"cont": " " + colours[0]["choices"][0]} for row in rows]
    likelihood = dataset(folder, "likelihood", rows, {0: choices[0]}, {"type": "LLInferencer"})

    # The example's own GSM8K entry, with the tiny model and one local question.
    example = Config.fromfile(EXAMPLE).to_dict()["model_dataset_combinations"][4]
    for split in ("train", "test"):
        (folder / f"{split}.jsonl").write_text(json.dumps({"question": "What is 2 + 3?", "answer": "#### 5"}) + "\n")
    example["models"][0] |= {"path": tiny.model("llada"), "run_cfg": {"num_gpus": 0}, "max_new_tokens": 32}
    example["datasets"][0]["path"] = str(folder)

    combinations = [
        {"models": [model("plain", "dream")], "datasets": [plain, likelihood, ppl]},
        {"models": [model("chat", "llada", apply_chat_template=True)], "datasets": [chat]},
        example,
    ]
    config = {part: [item for each in combinations for item in each[part]] for part in ("models", "datasets")}
    Config(config | {"model_dataset_combinations": combinations}).dump(folder / "config.py")
    command = [Path(sys.executable).with_name("opencompass"), "config.py", "-w", "out", "--debug"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (output,) = (folder / "out").iterdir()
    return output


def predictions(outputs, name):
    return list(json.loads((outputs / "predictions" / f"{name}.json").read_text()).values())


def test_replies_are_those_of_a_run(outputs, run_samples):
    plain = run_samples("dream", "toy_add", limit=DOCUMENTS)
    chat = run_samples("llada", "toy_add_chat", limit=DOCUMENTS, apply_chat_template=True)
    for name, samples in (("plain/plain", plain), ("chat/chat", chat)):
        assert [[row["prediction"]] for row in predictions(outputs, name)] == [sample["replies"] for sample in samples]
    assert "answer is 5" in predictions(outputs, "chat/chat")[0]["prediction"]


def test_likelihoods_are_those_of_a_run(outputs, run_samples):
    expected = [sample["replies"][0] for sample in run_samples("dream", "toy_colour")]
    found = [row["label: 0"]["Loglikelihood"] for row in predictions(outputs, "plain/likelihood")]
    assert found == pytest.approx(expected, abs=1e-3)


def test_perplexity_chooses_the_right_colours(outputs):
    assert [row["prediction"] for row in predictions(outputs, "plain/ppl")] == [0, 1, 2]


def test_perplexity_after_a_context_is_the_mean_loss_of_the_rest():
    scorer = DiffusionModel(tiny.model("dream"))
    context, answer = "Q: What colour is the cat?\nA:", " It is blue."
    loss = scorer.get_ppl([context + answer], [scorer.get_token_len(context)])
    assert -4 * loss == pytest.approx(scorer.get_loglikelihood([context + answer], [answer]))


def test_the_example_runs_through_to_its_summary(outputs):
    (row,) = predictions(outputs, "llada-gsm8k_cot/gsm8k")
    assert [turn["role"] for turn in row["origin_prompt"]] == ["HUMAN", "BOT"] * 4 + ["HUMAN"]
    (summary,) = (outputs / "summary").glob("*.csv")
    header, *lines = (line.split(",") for line in summary.read_text().splitlines())
    (scores,) = (line for line in lines if line[0] == "gsm8k")
    assert scores[header.index("llada-8b-instruct")] in ("0.00", "100.00")


def test_the_example_has_the_published_settings():
    found = {}
    for combination in Config.fromfile(EXAMPLE).model_dataset_combinations:
        options = build_model_from_cfg(combination.models[0] | {"path": tiny.model("llada")})._responder.options
        assert (options.apply_chat_template, options.temperature, options.steps) == (True, 0, None)
        switches = "C" * bool(options.confidence_eos_eot_inf) + "L" * bool(options.logits_eos_inf)
        found[combination.datasets[0].abbr] = f"{options.max_new_tokens}/{options.block_length}{switches}"
    assert found == {
        "lukaemon_mmlu_college_biology": "3/3",
        "mmlu_pro_math": "256/256",
        "hellaswag": "3/3",
        "ARC-c": "512/512",
        "gsm8k": "512/512C",
        "math": "512/512C",
        "openai_humaneval": "512/512L",
        "mbpp": "256/256C",
        "IFEval": "512/512C",
    }


def test_a_prompt_that_comes_again_gets_other_draws():
    sampler = DiffusionModel(tiny.model("llada"), temperature=5)
    assert len({sampler.generate(["Q: What is 2 + 3?\nA:"], 16)[0] for _ in range(3)}) == 3


def test_likelihood_under_the_template_is_refused():
    with pytest.raises(UserError, match="apply_chat_template=False"):
        DiffusionModel(tiny.model("llada"), apply_chat_template=True).get_ppl(["A cat."])
