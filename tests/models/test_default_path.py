"""Every family, as a user runs it on a machine with cards, against the same run on the CPU. The cards are stand-ins."""

import json
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dllm_runner import evaluate
from dllm_runner.cli.main import main
from dllm_runner.diffusion.likelihood import Span
from dllm_runner.engine.engine import Engine
from dllm_runner.engine.replicas import coordinator, spawning
from dllm_runner.engine.requests import Likelihood
from tests import stand_in_card, tiny
from tests.engine.replicas.test_replicas import hold_back_first_rank
from tests.stand_in_card import A100, H100, T4

GEMMA, OWN_CLASS = "diffusion-gemma", "own-class"
LAYERED = ("llada", "dream", "a2d-qwen3", "llada-moe", "sdar", "bd3lm", "fast-dllm-v2", "llada2")
NEWEST = ("nemotron", "llada2.2", "stable-diffcoder", "sdar-moe")  # The last two have no arithmetic of their own.
LAYERED += NEWEST
FAMILIES = (*LAYERED, "bert", OWN_CLASS, *[GEMMA] * hasattr(transformers, "DiffusionGemmaForBlockDiffusion"))
CACHES = {"llada": ("prefix", "dual"), "dream": ("prefix", "dual")}
CACHES |= dict.fromkeys(
    ("a2d-qwen3", "llada-moe", "fast-dllm-v2"), ("dual",)
)  # The other block-causal ones keep theirs.
ADAPTED = re.compile(r"^(?!.*vision).*layers\.(\d+\.(self_attn|attention)|1\.mlp\.(?!gate\.))")
# As research code does, it takes "cuda" for its own device.
OWN_SOURCE = """
import transformers


class Mine(transformers.ModernBertForMaskedLM):
    def forward(self, input_ids, attention_mask=None):
        return super().forward(input_ids.cuda() if input_ids.is_cuda else input_ids, attention_mask=attention_mask)
"""


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def slow_but_llada(families):
    return [family if family == "llada" else slow(family) for family in families]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with what tiny-models lacks: a checkpoint with its own class, some adaptors, and one more sum."""
    folder = tmp_path_factory.mktemp("models")
    own = shutil.copytree(tiny.model("bert"), folder / OWN_CLASS)
    (own / "mine.py").write_text(OWN_SOURCE)
    config = json.loads((own / "config.json").read_text()) | {"auto_map": {"AutoModelForMaskedLM": "mine.Mine"}}
    (own / "config.json").write_text(json.dumps(config))
    for family in set(FAMILIES) - {*tiny.FAMILIES, OWN_CLASS}:
        save_random_adaptor(family, folder / family)
    (folder / "add.jsonl").write_text(json.dumps({"question": "What is 0 + 8?", "answer": "8"}))
    tiny.changed_task(folder, "toy_add", dataset_kwargs={"data_files": {"test": str(folder / "add.jsonl")}})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", str(folder / "modules"))
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "modules"))
        yield folder


def save_random_adaptor(family, folder):
    """LoRA on all attention, and on one layer's MLP or experts. It is strong enough to move the likelihoods."""
    generator, factors = torch.Generator().manual_seed(0), {}
    for path in sorted(Path(tiny.model(family)).glob("*.safetensors")):
        for name, weight in sorted(load_file(path).items()):
            if weight.ndim == 2 and ADAPTED.search(name):
                for part, size in (("A", (2, weight.shape[1])), ("B", (len(weight), 2))):
                    key = f"base_model.model.{name.removesuffix('.weight')}.lora_{part}.weight"
                    factors[key] = torch.randn(size, generator=generator) / 7
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))


def runs_of(family, files):
    """By name, the options of each run."""
    bare = {"model": tiny.model(family), **tiny.told(family)}
    adaptor = tiny.adaptor(family) if family in tiny.FAMILIES else str(files / family)
    if family == OWN_CLASS:
        bare, adaptor = {"model": str(files / family), "trust_remote_code": True}, tiny.adaptor("bert")
    if family in NEWEST:  # These tasks are plain text. As chats they get nonsense, which rounding changes.
        bare["apply_chat_template"] = False
    writing = {"tasks": tiny.task("toy_add")}
    if family == "sdar-moe":  # On the task's first sum, its two best digits are 0.3% apart, and rounding decides.
        writing = {"tasks": str(files / "toy_add.yaml")}
    if family == GEMMA:  # It has no likelihood, cache or other sampler.
        return {"adaptor": bare | writing | {"adaptor": adaptor}}
    both = {"tasks": f"{writing['tasks']},{tiny.task('toy_colour')}"}
    runs = {"adaptor": bare | both | {"adaptor": adaptor}, "sampler": bare | both | {"sampler": "entropy_bounded"}}
    if family == "nemotron":
        runs["autoregressive"] = runs["adaptor"] | {"mode": "autoregressive"}
        runs["self_speculation"] = bare | writing | {"mode": "self_speculation", "adaptor": tiny.DRAFT_ADAPTOR}
    cached = runs["adaptor"] | writing | {"threshold": 0.9, "block_length": 16}  # The threshold spares passes.
    return runs | {kind: cached | {"cache": kind} for kind in CACHES.get(family, ())}


def run(**options):
    with tempfile.TemporaryDirectory() as folder:
        results = evaluate(output=folder, limit=1, show_progress=False, fail_on_error=True, **options)
        return results, replies_in(folder)


def replies_in(folder):
    """Texts and log-likelihoods."""
    replies = [reply for sample in tiny.read_lines(Path(folder, "samples.jsonl")) for reply in sample["replies"]]
    return [reply[0] if isinstance(reply, list) else reply for reply in replies]


@cache
def on_cpu(**options):
    return run(device="cpu", **options)[1]


def close_to(replies):
    """As far as 16 bits allow."""
    return [reply if isinstance(reply, str) else pytest.approx(reply, rel=0.03, abs=0.1) for reply in replies]


def check_family(family, files, count, capability, **placement):
    runs = runs_of(family, files)
    dtype = "float16" if capability == T4 else "bfloat16"
    # On any device, bfloat16 moves one likelihood of the tiny SDAR with experts by 4%. So its reference is as rounded.
    rounded = {"dtype": dtype} if family == "sdar-moe" else {}
    expected = {name: on_cpu(**options, **rounded) for name, options in runs.items()}
    if family != GEMMA:
        assert expected["adaptor"][1:] != close_to(expected["sampler"][1:]), "A run without the adaptor would pass."
    with stand_in_card.cards(count, capability) as machine:
        for name, options in runs.items():
            results, replies = run(**options, **placement)
            assert replies == close_to(expected[name]), name
            assert results["model"]["dtype"] == dtype
    return machine, results


@pytest.mark.parametrize("family", slow_but_llada(FAMILIES))
@pytest.mark.parametrize("capability", [H100, slow(A100), slow(T4)], ids=["H100", "A100", "T4"])
def test_one_card(family, capability, files):
    machine, _ = check_family(family, files, 1, capability)

    assert machine.calls["linear"]
    assert not machine.planned_shapes


@pytest.mark.parametrize(
    "family", ["sdar", *(slow(name) for name in FAMILIES if name not in ("sdar", "bert", OWN_CLASS))]
)
def test_one_model_over_two_cards(family, files):
    _, results = check_family(family, files, 2, H100, model_parallel=True)

    assert results["environment"]["replicas"] == 1


@pytest.mark.slow
def test_two_replicas(files, monkeypatch):
    """The second card's process answers everything, since the first would be done before it had started."""
    monkeypatch.setattr(spawning, "start_replica", stand_in_card.start_on_two_cards)
    hold_back_first_rank(monkeypatch)
    runs = [*runs_of("llada", files).values(), *(runs_of(family, files)["adaptor"] for family in FAMILIES[1:])]
    expected = [on_cpu(**options) for options in runs]

    with stand_in_card.cards(2):  # As in a sweep, one process serves all the runs.
        found = coordinator.coordinated(lambda: [run(**options) for options in runs])()

    for options, (results, replies), on_the_cpu in zip(runs, found, expected, strict=True):
        assert (results["environment"]["replicas"], replies) == (2, close_to(on_the_cpu)), options


def test_a_run_on_the_second_card_makes_that_the_current_one(files):
    options = runs_of(OWN_CLASS, files)["sampler"]
    with stand_in_card.cards(2):
        _, replies = run(**options, device="cuda:1")
        assert torch.cuda.current_device() == 0

    assert replies == close_to(on_cpu(**options))


def test_the_bare_command(tmp_path):
    options = {"model": tiny.model("llada"), "adaptor": tiny.adaptor("llada"), "tasks": tiny.task("toy_colour")}
    with stand_in_card.cards() as machine:
        assert main(["run", *(f"--{name}={value}" for name, value in options.items()), f"--output={tmp_path}"]) == 0

    expected = on_cpu(**options)
    assert replies_in(tmp_path)[: len(expected)] == close_to(expected)
    assert machine.calls["_flash_attention_forward"]


@pytest.mark.parametrize("family", slow_but_llada(LAYERED))
def test_with_tritons_kernels(family, files, caplog, monkeypatch):
    """The interpreter is slow, so the runs above go without the kernels, and this one has one short answer."""
    pytest.importorskip("triton")
    monkeypatch.setattr("dllm_runner.models.fast_steps.trials", lambda *_: ())  # test_triton.py runs them.
    options = runs_of(family, files)["adaptor"]
    request = Likelihood(spans=(Span((40, 41, 42), (43,), ()),), mc_num=1, block_length=4)

    def likelihood(**placement):
        checkpoint, denoiser = tiny.load(options["model"], options["adaptor"], **tiny.told(family), **placement)
        return tiny.answers(Engine.for_checkpoint(denoiser, checkpoint), [request])[0].loglikelihood

    with stand_in_card.cards(), stand_in_card.interpreting() as launched:
        found = likelihood(device="cuda", dtype="float16")  # Which the interpreter rounds as a card does.

    assert [found] == close_to([likelihood()])
    assert "Running slower" not in caplog.text
    assert launched
