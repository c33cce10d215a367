"""lm-eval's real vllm class, over a stand-in for the vllm package, which needs a GPU."""

import importlib.metadata
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from dllm_runner.errors import OtherRunError, UserError
from tests.engine.backends.stand_in_server import evaluate

seen = SimpleNamespace(loads=[], params=[], adaptors=[])


class LLM:
    def __init__(self, **arguments):
        seen.loads.append(arguments)
        self.llm_engine = SimpleNamespace(model_config=SimpleNamespace(max_model_len=512))

    def generate(self, prompts, sampling_params, lora_request, use_tqdm=False):
        seen.params += sampling_params
        seen.adaptors.append(lora_request)
        return [SimpleNamespace(outputs=[SimpleNamespace(text="7")]) for _ in prompts]


@pytest.fixture(autouse=True)
def vllm(monkeypatch):
    def remote(**_):
        return lambda function: SimpleNamespace(remote=function)

    modules = {
        "vllm": {"LLM": LLM, "SamplingParams": SimpleNamespace, "TokensPrompt": dict},
        "vllm.lora.request": {"LoRARequest": lambda name, number, path: path},
        "vllm.tokenizers": {"get_tokenizer": lambda place, **_: AutoTokenizer.from_pretrained(place)},
        "vllm.entrypoints.chat_utils": {"resolve_hf_chat_template": lambda **_: None},
        "ray": {"remote": remote, "get": list, "shutdown": lambda: None},
    }
    for name, members in modules.items():
        module = ModuleType(name)
        vars(module).update(members, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
    real = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.8.0" if name == "vllm" else real(name))
    vars(seen).update(loads=[], params=[], adaptors=[])


def test_the_seed_reaches_every_sample(autoregressive):
    for seed in (1, 2):
        evaluate(autoregressive, backend="vllm", seed=seed, temperature=1, repeats=2)
    assert [load["seed"] for load in seen.loads] == [1, 2]
    assert len({params.seed for params in seen.params}) == 16


def test_data_parallel_replicas_load_once(autoregressive, tmp_path):
    (table := tmp_path / "many.csv").write_text("question,answer\n" + "".join(f"{n}?,7\n" for n in range(300)))
    results = evaluate(autoregressive, str(table), limit=None, backend="vllm", backend_args="data_parallel_size=2")
    assert (results["results"]["many"]["exact_match,none"], len(seen.loads)) == (1, 2)


def test_an_adaptor_is_applied_and_belongs_to_the_run(autoregressive, tmp_path):
    def train(**config):
        lora = LoraConfig(r=24, target_modules=["q_proj"], **config)
        get_peft_model(AutoModelForCausalLM.from_pretrained(autoregressive), lora).save_pretrained(adaptor)

    adaptor = str(tmp_path / "adaptor")
    train()
    results = evaluate(autoregressive, output=tmp_path / "run", backend="vllm", adaptor=adaptor)
    assert (seen.adaptors, seen.loads[0]["max_lora_rank"], results["adaptor"]["path"]) == ([adaptor], 32, adaptor)

    train(lora_alpha=1)
    with pytest.raises(OtherRunError, match="adaptor was"):
        evaluate(autoregressive, output=tmp_path / "run", backend="vllm", backend_args={"lora_local_path": adaptor})
    train(alpha_pattern={"q_proj": 2})
    with pytest.raises(UserError, match="plain LoRA"):
        evaluate(autoregressive, backend="vllm", adaptor=adaptor)
