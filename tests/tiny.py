"""The tiny models and their expected outputs."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import yaml

TINY = Path(__file__).parent / "tiny-models"
FAMILIES = ("llada", "dream", "bert")
DRAFT_ADAPTOR = str(TINY / "tiny-nemotron" / "linear_spec_lora")
UNCASED = "distilbert/distilbert-base-uncased"


def model(family):
    return str(TINY / f"tiny-{family}")


@cache
def roberta():
    """A random one, for its habits: positions that count from the padding's id, and a mask that takes a space."""
    import tokenizers
    import transformers

    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train([str(TINY.parents[1] / "LICENSE")], 600, 1, False, ["<s>", "<pad>", "</s>", "<unk>"])
    backend.add_special_tokens([tokenizers.AddedToken("<mask>", lstrip=True)])
    backend.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    roles = {"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, model_max_length=512, **roles)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.RobertaConfig(vocab_size=len(tokenizer), max_position_embeddings=514, **sizes)
    folder = tempfile.mkdtemp(prefix="tiny-roberta-")
    atexit.register(shutil.rmtree, folder)
    for part in (tokenizer, transformers.RobertaForMaskedLM(config)):
        part.save_pretrained(folder)
    return folder


def named(name):
    return roberta() if name == "roberta" else name


def told(family):
    """The option that a checkpoint needs, where its name does not say how it was trained."""
    return {"model_type": "mdlm" if family.startswith("a2d") else "llada2.0" if family == "llada2" else "auto"}


def copy_of(family, folder, without=(), **config):
    """A copy of a checkpoint, with some keys of its config left out or replaced."""
    shutil.copytree(model(family), folder)
    saved = json.loads((folder / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps({key: saved[key] for key in saved if key not in without}))
    return folder


def adaptor(family):
    return str(TINY / f"tiny-{family}-lora")


def task(name):
    return str(TINY / "tasks" / f"{name}.yaml")


def changed_task(folder, name, **changes):
    """A task file in `folder`, with some of its keys replaced."""
    config = yaml.safe_load(Path(task(name)).read_text()) | changes
    files = config["dataset_kwargs"]["data_files"]
    files |= {split: str(TINY / "tasks" / file) for split, file in files.items()}
    path = folder / f"{config['task']}.yaml"
    path.write_text(yaml.safe_dump(config))
    return str(path)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def cases(kind, family, with_adaptor):
    if family not in FAMILIES:
        return read_lines(TINY / "expected" / f"{kind}-{family}.jsonl")
    lines = read_lines(TINY / "expected" / f"{kind}.jsonl")
    return [case for case in lines if case["model"] == f"tiny-{family}" and bool(case["adaptor"]) == with_adaptor]


@cache
def load(model_folder, adaptor_folder=None, dtype="float32", device="cpu", **options):
    """A checkpoint and its denoiser."""
    from dllm_runner.models.checkpoint import open_checkpoint
    from dllm_runner.models.loading import Loader, check_weights
    from dllm_runner.models.placement import choose_placements
    from dllm_runner.options import Options

    options = Options(model=model_folder, adaptor=adaptor_folder, dtype=dtype, device=device, **options)
    checkpoint = open_checkpoint(options)
    check_weights(checkpoint)
    return checkpoint, Loader().load(checkpoint, choose_placements(options)[0])


def engine(family, with_adaptor=False, batch_size=None, **placement):
    from dllm_runner.engine.engine import Engine

    checkpoint, denoiser = load(model(family), adaptor(family) if with_adaptor else None, **told(family), **placement)
    return Engine.for_checkpoint(denoiser, checkpoint, batch_size)


def answers(runner, requests, together=False):
    """The answers to a list of requests, in its order."""
    keyed = {str(index): request for index, request in enumerate(requests)}
    groups = [keyed] if together else [{key: request} for key, request in keyed.items()]
    finished = {key: answer for update in runner.run(groups) for key, answer in update.finished.items()}
    return [finished[key] for key in keyed]


def logits(denoiser, ids, grid=None, is_draft=False):
    """[positions, vocabulary] for one sequence."""
    import torch

    from dllm_runner.models.denoiser import Feed

    with torch.inference_mode():
        feed = Feed(tuple(ids), list(range(len(ids))), grid=grid, is_draft=is_draft)
        return denoiser.logits(denoiser.encode([feed])).float().cpu()


def generation(case, **changes):
    """The request for a case of generation.jsonl."""
    from dllm_runner.diffusion.sampling import Sampling
    from dllm_runner.engine.requests import Generation

    settings = dict.fromkeys(("block_length", "steps"), case["settings"]["max_new_tokens"]) | case["settings"] | changes
    return Generation(prompt=tuple(case["prompt_ids"]), suffix=tuple(case["suffix_ids"]), sampling=Sampling(**settings))


def likelihood(case, **settings):
    """The request for a case of likelihood.jsonl."""
    from dllm_runner.diffusion.likelihood import Span
    from dllm_runner.engine.requests import Likelihood

    span = Span(*(tuple(case[part]) for part in ("prompt_ids", "target_ids", "suffix_ids")))
    return Likelihood(spans=(span,), cfg_scale=case["cfg_scale"], **settings)


def with_sampler(request, sampler, **arguments):
    """The request, decoded by a shipped sampler, a file's or a function."""
    from dataclasses import replace

    from dllm_runner.options import Options
    from dllm_runner.samplers.loading import load_sampler

    source = Options(sampler=sampler).sampler
    loaded = load_sampler(source)
    sampling = replace(request.sampling, sampler=loaded.name, sampler_args=arguments, sampler_digest=loaded.digest)
    loaded.check(sampling)
    return replace(request, sampling=sampling, sampler_source=source)
