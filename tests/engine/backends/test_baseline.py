import json
import shutil

import lm_eval
import pytest
import torch
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM, AutoTokenizer

import dllm_runner
from dllm_runner.cli.main import main
from dllm_runner.errors import OtherRunError, UserError
from tests import tiny

ADD, COLOUR = tiny.task("toy_add"), tiny.task("toy_colour")


def evaluate(model, tasks=ADD, output=None, **options):
    return dllm_runner.evaluate(model, tasks, output, **{"limit": 3, "device": "cpu", "show_progress": False} | options)


def replies(folder):
    return [sample["replies"] for sample in tiny.read_lines(folder / "samples.jsonl")]


def assert_equals_lm_eval(model, folder, *, arguments=None, options=None, **shared):
    """On a task of each request type: every prompt, every answer, and every metric."""
    generation = {"until": ["\n\n", "?"], "max_gen_toks": 6, "repetition_penalty": 1.3}
    metrics = [{"metric": name} for name in ("acc", "acc_norm", "acc_mutual_info")]
    bare = {"doc_to_choice": None, "doc_to_target": " {{choices[label]}}", "metric_list": None}
    tasks = [
        tiny.changed_task(folder, "toy_add", generation_kwargs=generation),
        tiny.changed_task(folder, "toy_colour", metric_list=metrics),
        tiny.changed_task(folder, "toy_colour", task="last_word", output_type="loglikelihood", **bare),
        tiny.changed_task(folder, "toy_colour", task="text", output_type="loglikelihood_rolling", **bare),
    ]
    ours = evaluate(model, tasks, folder / "run", **shared, **options or {})
    arguments = {"pretrained": model, "dtype": "float32"} | (arguments or {})
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    theirs = lm_eval.simple_evaluate(
        "hf", arguments, list(ours["results"]), device="cpu", limit=3, task_manager=manager, bootstrap_iters=0, **shared
    )

    assert ours["status"] == "complete" and len(ours["results"]) == 4
    samples = {(sample["task"], sample["doc_id"]): sample for sample in tiny.read_lines(folder / "run/samples.jsonl")}
    for task, scores in theirs["results"].items():
        scores = {key: value for key, value in scores.items() if "," in key and "_stderr" not in key}
        assert scores and {key: ours["results"][task][key] for key in scores} == pytest.approx(scores, rel=1e-4)
        for logged in theirs["samples"][task]:
            answers = [first[0] if isinstance(first, tuple) else first for first, *_ in logged["resps"]]
            assert samples[task, logged["doc_id"]]["prompt"] == logged["arguments"][0][0]
            assert samples[task, logged["doc_id"]]["replies"] == pytest.approx(answers, abs=1e-4)
    return ours


@pytest.mark.slow
def test_a_real_model_scores_as_under_lm_eval(tmp_path):
    results = assert_equals_lm_eval("distilbert/distilgpt2", tmp_path)

    assert (results["model"]["backend"], results["model"]["family"]) == ("hf", "gpt2")
    assert any(text.strip() for (text,) in replies(tmp_path / "run")[:3])


@pytest.mark.slow
def test_a_chat_scores_as_under_lm_eval_and_its_run_serves_every_command(autoregressive, tmp_path, capsys):
    results = assert_equals_lm_eval(autoregressive, tmp_path, apply_chat_template=True, system_instruction="Be brief.")
    assert not results.get("bounds")

    evaluate(tiny.model("llada"), COLOUR, tmp_path / "diffusion", mc_num=2)
    assert main(["compare", str(tmp_path / "run"), str(tmp_path / "diffusion")]) == 0
    assert "are exact" in " ".join(capsys.readouterr().out.split())
    assert main(["report", str(tmp_path / "run")]) == 0
    assert "forward passes are unknown" in (tmp_path / "run/report.html").read_text()
    assert main(["score", str(tmp_path / "run"), "--output", str(tmp_path / "again")]) == 0
    again = json.loads((tmp_path / "again/results.json").read_text())
    assert again["results"]["toy_colour"] == results["results"]["toy_colour"]
    assert not again.get("bounds") and "have changed" not in capsys.readouterr().out


@pytest.mark.slow
def test_an_adaptor_is_refused_until_the_user_says_how_it_was_trained(autoregressive, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(autoregressive), config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight)
    model.save_pretrained(adaptor := str(tmp_path / "adaptor"))

    for named in ({"model": adaptor}, {"model": autoregressive, "adaptor": adaptor}):
        with pytest.raises(UserError, match=r"--model-type .* --backend hf"):
            evaluate(**named)
    options = {"adaptor": adaptor, "backend": "hf"}
    results = assert_equals_lm_eval(autoregressive, tmp_path, arguments={"peft": adaptor}, options=options)
    assert results["adaptor"]["digest"]
    with pytest.raises(OtherRunError, match="adaptor was"):
        evaluate(autoregressive, COLOUR, tmp_path / "run")


@pytest.mark.slow
def test_a_stopped_run_resumes_with_the_same_samples_and_only_the_same_backend(autoregressive, tmp_path, monkeypatch):
    task = tiny.changed_task(tmp_path, "toy_add", repeats=2)
    options = {"temperature": 2, "max_new_tokens": 4, "until": "nothing"}
    evaluate(autoregressive, task, tmp_path / "whole", **options)
    generate, asked = HFLM.generate_until, []

    def fail_at_the_second(model, instances, **keywords):
        asked.extend(instances)
        if len(asked) == 4:
            raise RuntimeError("out of memory")
        return generate(model, instances, **keywords)

    monkeypatch.setattr(HFLM, "generate_until", fail_at_the_second)
    with pytest.raises(UserError, match=r"out of memory.*resume"):
        evaluate(autoregressive, task, tmp_path / "run", **options)
    evaluate(None, task, tmp_path / "run", backend="hf", backend_args={"pretrained": autoregressive}, **options)

    assert len(asked) == 4 + 4
    assert replies(tmp_path / "run") == replies(tmp_path / "whole")
    assert all(first != second for first, second in replies(tmp_path / "run"))
    assert evaluate(autoregressive, task, tmp_path / "run", batch_size=4, **options)["status"] == "complete"
    with pytest.raises(OtherRunError, match="add_bos_token"):
        evaluate(autoregressive, task, tmp_path / "run", backend_args="add_bos_token=true", **options)
    changed = shutil.copytree(autoregressive, tmp_path / "changed")
    (changed / "generation_config.json").write_text('{"top_k": 2}')
    with pytest.raises(OtherRunError, match="generation_config"):
        evaluate(changed, task, tmp_path / "run", **options)


def test_cut_prompts_and_replies_are_counted(autoregressive):
    results = evaluate(autoregressive, max_length=6, max_new_tokens=1, until="nothing")

    assert results["counts"]["toy_add"]["truncated_prompts"] == 3
    assert results["cost"]["toy_add"]["forward_passes"] == 0


@pytest.mark.slow
def test_a_recipe_gives_its_prompts_and_never_a_backend(autoregressive, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(yaml.safe_dump({"options": {"steps": 4, "max_new_tokens": 2}}))
    results = evaluate(autoregressive, recipe=str(recipe), output=tmp_path / "run", backend="hf")
    assert results["settings"]["toy_add"]["max_new_tokens"] == 2
    assert "The recipe sets steps, which the backend hf does not take." in results["warnings"]
    assert "--backend hf" in (tmp_path / "run/recipe.yaml").read_text().splitlines()[0]

    repeated = evaluate(None, None, recipe=str(tmp_path / "run/recipe.yaml"))
    assert repeated["recipe"]["scores"]["toy_add"]["deviations"] == []
    recipe.write_text(yaml.safe_dump({"options": {"backend": "hf"}}))
    with pytest.raises(UserError, match="backend"):
        evaluate(autoregressive, recipe=str(recipe))


def test_a_class_needs_no_checkpoint():
    results = evaluate(None, [ADD, COLOUR], backend="dummy", device=None)

    assert (results["status"], results["model"]["name"]) == ("complete", "dummy")


def test_a_diffusion_model_under_hf_is_warned_of(capsys):
    assert main(["run", "--model", tiny.model("bert"), "--backend", "hf", "--tasks", COLOUR, "--dry-run"]) == 0
    assert "is a bert diffusion model" in capsys.readouterr().out


def test_a_dry_run_shows_the_prompt_and_loads_nothing(autoregressive, capsys, monkeypatch):
    monkeypatch.setattr(HFLM, "__init__", lambda pretrained: pytest.fail("weights were loaded"))

    assert main(["run", "--model", autoregressive, "--tasks", f"{ADD},{COLOUR}", "--dry-run"]) == 0
    shown = capsys.readouterr().out
    assert "A:[[up to 32 tokens]]" in shown and "A:[[scored: " in shown and "unknown" in shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 0, "mc_num": 4}, "threshold, mc_num cannot apply to the backend hf"),
        ({"backend": "hff"}, "Did you mean 'hf'"),
        ({"backend": "hf", "model_type": "mdlm"}, "model_type cannot apply"),
        ({"backend_args": "pretrained=another"}, "Keep one"),
        ({"backend_args": "dtype=float16", "dtype": "float32"}, "Keep one"),
        ({"device": "cpu,cpu"}, "takes one device"),
        ({"max_new_tokens": 4096}, "Lower --max-new-tokens"),
        ({"model": tiny.model("llada"), "backend_args": "a=1"}, "no backend to take it"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(autoregressive, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        evaluate(**{"model": autoregressive, "output": tmp_path / "run"} | options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("temperature", [0, 3])
@pytest.mark.slow
def test_a_checkpoints_generation_config_changes_no_reply(autoregressive, tmp_path, temperature):
    tuned = shutil.copytree(autoregressive, tmp_path / "tuned")
    hidden = {"repetition_penalty": 5.0, "no_repeat_ngram_size": 1, "do_sample": True, "top_k": 1, "num_beams": 2}
    (tuned / "generation_config.json").write_text(json.dumps(hidden))
    for model, name in ((autoregressive, "plain"), (tuned, "again")):
        evaluate(model, output=tmp_path / name, max_new_tokens=8, temperature=temperature)
    assert replies(tmp_path / "again") == replies(tmp_path / "plain")


def test_no_kernel_is_fetched_from_the_hub(autoregressive, monkeypatch):
    asked, load = [], AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        AutoModelForCausalLM, "from_pretrained", lambda *place, **given: asked.append(given) or load(*place, **given)
    )
    evaluate(autoregressive, limit=1, max_new_tokens=1)
    assert [given["use_kernels"] for given in asked] == [False]


def test_thinking_in_special_tokens_is_neither_cut_nor_scored(autoregressive, tmp_path, monkeypatch):
    thinker = shutil.copytree(autoregressive, tmp_path / "thinker")
    tokenizer = AutoTokenizer.from_pretrained(thinker)
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    tokenizer.save_pretrained(thinker)
    said = torch.tensor([tokenizer.encode("[THINK]The answer is 1\n\nNo[/THINK]The answer is 5\n\nMore")])
    monkeypatch.setattr(HFLM, "_model_generate", lambda _, context, **__: torch.cat([context, said], dim=1))
    results = evaluate(thinker, output=tmp_path / "run", limit=1, max_new_tokens=64)
    assert replies(tmp_path / "run") == [["[THINK]The answer is 1\n\nNo[/THINK]The answer is 5"]]
    assert results["results"]["toy_add"]["exact_match,number"] == 1
