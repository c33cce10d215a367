import copy
import random

import numpy as np
import peft
import pytest
import torch
import transformers

from dllm_runner import UserError, evaluate
from tests import tiny

COLOUR = {"tasks": tiny.task("toy_colour"), "limit": 3, "show_progress": False}


@pytest.fixture
def bert():
    model = transformers.AutoModelForMaskedLM.from_pretrained(tiny.model("bert"), dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(tiny.model("bert"))


def replies(folder):
    return np.array([sample["replies"] for sample in tiny.read_lines(folder / "samples.jsonl")])


def test_a_model_in_training_is_scored_as_saved_and_left_as_found(bert, tmp_path):
    model = peft.PeftModel.from_pretrained(bert[0], tiny.adaptor("bert"), is_trainable=True).train()
    model.base_model.model.head.eval()
    modes, weights = [layer.training for layer in model.modules()], copy.deepcopy(model.state_dict())
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    results = evaluate(model, tokenizer=bert[1], output=tmp_path / "live", **COLOUR)

    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert modes == [layer.training for layer in model.modules()]
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    model(input_ids=torch.tensor([[1, 2, 3]])).logits.sum().backward()
    evaluate(tiny.model("bert"), adaptor=tiny.adaptor("bert"), output=tmp_path / "saved", device="cpu", **COLOUR)
    assert results["results"]["toy_colour"]["acc,none"] == 0
    assert replies(tmp_path / "live") == pytest.approx(replies(tmp_path / "saved"), abs=1e-3)


def test_a_later_round_reuses_nothing_and_keeps_the_models_dtype(bert, tmp_path):
    model, tokenizer = bert
    first = evaluate(model.bfloat16(), tokenizer=tokenizer, output=tmp_path, **COLOUR)
    model = peft.PeftModel.from_pretrained(model, tiny.adaptor("bert"))
    second = evaluate(model, tokenizer=tokenizer, output=tmp_path, **COLOUR)

    assert [run["results"]["toy_colour"]["acc,none"] for run in (first, second)] == [1, 0]
    assert second["model"]["dtype"] == "bfloat16"


def test_a_saved_models_run_is_not_overwritten(bert, tmp_path):
    evaluate(tiny.model("bert"), output=tmp_path, **COLOUR)
    with pytest.raises(UserError, match="another model"):
        evaluate(bert[0], tokenizer=bert[1], output=tmp_path, **COLOUR)


def test_another_class_with_dreams_layers_runs_only_if_it_computes_the_same():
    class DreamConfig(transformers.Qwen2Config):
        model_type = "Dream"

    class DreamModel(transformers.Qwen2ForCausalLM):
        def forward(self, input_ids):
            return super().forward(input_ids, attention_mask=torch.zeros(1, 1, *[input_ids.shape[1]] * 2))

    tokenizer = transformers.Qwen2TokenizerFast.from_pretrained(tiny.model("dream"))
    model = DreamModel.from_pretrained(
        tiny.model("dream"), config=DreamConfig.from_pretrained(tiny.model("dream")), dtype=torch.float32
    )
    assert evaluate(model, tokenizer=tokenizer, **COLOUR)["results"]["toy_colour"]["acc,none"] == 1

    model.__class__ = transformers.Qwen2ForCausalLM
    with pytest.raises(UserError, match="does not compute what a dream model does"):
        evaluate(model, tokenizer=tokenizer, **COLOUR)


def test_bad_calls(bert):
    with pytest.raises(UserError, match="needs its tokenizer"):
        evaluate(bert[0], **COLOUR)
    with pytest.raises(UserError, match="dtype does not apply"):
        evaluate(bert[0], tokenizer=bert[1], dtype="bfloat16", **COLOUR)
    with pytest.raises(UserError, match="goes with a live model"):
        evaluate(tiny.model("bert"), tokenizer=bert[1], **COLOUR)
