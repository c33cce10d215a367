"""Opening the model that some options name: in our own engine, in one of lm-eval's classes, or on a server."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from lm_eval.models.api_models import TemplateAPI

from dllm_runner.engine.backends.backend import Backend
from dllm_runner.engine.backends.model_class import ModelClass, find_class, parameters_of
from dllm_runner.engine.backends.server import Server
from dllm_runner.engine.model import Chat, Model
from dllm_runner.engine.replicas.coordinator import count_replicas, open_runner, own_placements
from dllm_runner.engine.replicas.launcher import current_launch
from dllm_runner.engine.replicas.replica import LocalEngine
from dllm_runner.engine.requests import Generation, Request
from dllm_runner.engine.runner import Runner
from dllm_runner.engine.task_settings import (
    DEFAULT_MC_NUM,
    likelihood_block_length,
    likelihood_guidance,
    resolve_sampling,
    sampling_of,
    thinking_switch,
)
from dllm_runner.errors import AutoregressiveError, UserError
from dllm_runner.families.family import Family
from dllm_runner.models.checkpoint import Checkpoint, locate_both, open_checkpoint
from dllm_runner.models.live import LiveModel, borrow
from dllm_runner.models.loading import Loader, check_placement, check_weights
from dllm_runner.models.placement import Placement
from dllm_runner.options import EIGHT_BITS, Options, names_with
from dllm_runner.options.declaring import SetBy, Trait, Tuning
from dllm_runner.results import upgrade
from dllm_runner.results.secrecy import is_address, storable_options
from dllm_runner.samplers.loading import Sampler
from dllm_runner.tasks.prompts.encoding import Encoder
from dllm_runner.tasks.prompts.prompt_guard import guarded_renderer
from dllm_runner.wording import flag


def open_model(
    options: Options,
    live: LiveModel | None = None,
    *,
    loader: Loader | None = None,
    alone: bool = False,
    note: Callable[[str], None] = lambda _: None,
) -> Model:
    """Reads and checks a model's files, but loads no weights.

    A `loader` can keep a base model in memory between runs. A model that is `alone` runs one replica, in this process.
    Any other must be loaded within a `coordinated` command. `note` gets a line for the log before each slow step.
    """
    if live and (options.backend or options.backend_args):
        raise UserError("A backend cannot take a live model. Save the model, and name its folder.")
    if options.backend or is_address(options.model):
        return _open_backend(options, options.backend, note)
    try:
        model = EngineModel(options, live, loader or Loader(), note, alone=alone or live is not None)
    except AutoregressiveError:
        # An adaptor may have made a diffusion model of it, which would score badly here without any error.
        if live or options.model_type != "auto" or locate_both(options)[1]:
            raise
        baseline = _open_backend(options, "hf", note)
        baseline.notes.append(f"{baseline.name} is autoregressive, so lm-eval's hf class answers for it")
        return baseline
    if options.backend_args:
        raise UserError(f"backend_args is set, and there is no backend to take it. {flag('backend', verb='Pass')} too.")
    return model


@contextmanager
def python_arguments(model: Any, tokenizer: Any, options: dict[str, Any]) -> Iterator[tuple[Options, LiveModel | None]]:
    """Parses the arguments of `evaluate` or `generate`. A live model is borrowed until the block ends."""
    if model is None or isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise UserError("tokenizer goes with a live model. A saved model brings its own, so leave it out.")
        yield Options.parse(options | {"model": model}), None
    else:
        with borrow(model, tokenizer) as live:
            yield Options.parse(options | {"model": live.name}), live


def _open_backend(options: Options, backend: str | None, note: Callable[[str], None]) -> Backend:
    """`backend` is None for a server."""
    storable_options(options.given())  # From here on, messages hide whatever may be a key.
    if current_launch():
        raise UserError("A backend or a server needs only one process. Run the command without the launcher.")
    opened = _open_class(options, backend, note) if backend else _open_server(options)
    if names := opened.unhonoured(options, SetBy.USER):
        served = "" if backend else " A server's decoding and hardware are set when it starts."
        raise UserError(f"{', '.join(names)} cannot apply to {opened.title}.{served} Leave that out.")
    return opened


def _open_server(options: Options) -> Backend:
    if options.set_by("model") != SetBy.USER:
        raise UserError(
            f"A recipe cannot choose a server. To send it the prompts, {flag('model', options.model, verb='pass')}."
        )
    return Server(str(options.model), options)


def _open_class(options: Options, backend: str, note: Callable[[str], None]) -> Backend:
    if is_address(options.model):
        raise UserError(
            f"Leave {flag('backend')} out for a server, or give {backend} its address as base_url in "
            f"{flag('backend_args')}."
        )
    if backend.endswith(".py") or ".py:" in backend:  # No recipe or run folder can set a backend, so the user did.
        from dllm_runner.engine.backends.users_class import UsersClass  # Slow to import.

        return UsersClass(backend, options, note)
    model_class = find_class(backend)
    if "pretrained" not in parameters_of(model_class) or issubclass(model_class, TemplateAPI):
        return ModelClass(backend, options, note)
    from dllm_runner.engine.backends.baseline import Baseline  # Slow to import.

    return Baseline(backend, options, note)


class EngineModel(Model):
    """A diffusion model that our own engine decodes, from a checkpoint or live."""

    family: Family
    max_length: int
    has_tokenizer = True

    def __init__(
        self, options: Options, live: LiveModel | None, loader: Loader, note: Callable[[str], None], *, alone: bool
    ) -> None:
        self._options, self._live, self._loader, self._note, self._alone = options, live, loader, note, alone
        placements = [live.placement] if live else own_placements(options)
        if alone and len(placements) > 1 and "," in (options.device or ""):
            raise UserError("This runs one replica. Name one device, or use `dllm-eval run` for a replica on each.")
        self.checkpoint = checkpoint = live.open_checkpoint(options) if live else open_checkpoint(options)
        source, family = checkpoint.source, checkpoint.family
        resolve_sampling(options, {}, family)  # Refuses the options that this family cannot take.
        check_placement(checkpoint, placements[0])

        named_template = Tuning(True, "a chat template was named") if options.chat_template else None
        names = [name for place in checkpoint.sources for name in place.names]
        tuning = options.tuning or named_template or checkpoint.tuning
        super().__init__(
            source.name, replace(tuning, has_bare_text=True) if checkpoint.has_bare_text else tuning, names
        )
        self.placements, self.replicas = (placements[:1], 1) if alone else (placements, count_replicas(placements))
        self.family, self.max_length = family, checkpoint.max_length
        self.chat_template = checkpoint.tokenizer.chat_template
        self.can_chat = self.chat_template is not None
        self.folders = [place.folder for place in checkpoint.sources]
        self.notes, self.warnings = checkpoint.notes, checkpoint.warnings
        self.first_block_length = upgrade.first_block_length(
            family.name, source.name, checkpoint.config, from_hub=bool(source.revision)
        )

    def render_chat(self, options: Options, messages: Chat, add_generation_prompt: bool = True) -> str:
        return guarded_renderer(self.checkpoint, options)(messages, add_generation_prompt)

    def count_tokens(self, text: str) -> int:
        return len(self.checkpoint.tokenizer.encode(text))

    def encoder(self, options: Options) -> Encoder:
        return Encoder(self.checkpoint, options, self.tuning)

    def settings(
        self, options: Options, sampler: Sampler | None, *, generates: bool, scores_likelihoods: bool
    ) -> dict[str, Any]:
        # These may be a recipe's settings, with a cache that this model lacks and that the user has turned off.
        family = replace(self.family, can_cache=True)
        settings: dict[str, Any] = dict(thinking_switch(options, family)) if options.apply_chat_template else {}
        settings |= {"dtype": options.dtype} if options.dtype in EIGHT_BITS else {}
        if generates:
            sampling = replace(sampling_of(options, family), sampler_digest=sampler.digest if sampler else None)
            foreign = set(names_with(Trait.FAMILY)) - family.defaults.keys()
            settings |= {name: value for name, value in asdict(sampling).items() if name not in foreign}
            settings |= {"until": list(options.until or ()), "think_end_token": options.think_end_token}
        if scores_likelihoods:
            settings |= {"mode": options.mode or family.defaults["mode"]} if family.modes else {}
            settings |= {"first_token_score": True} if options.first_token_score else {}
            if family.in_mode(options.mode).exact_likelihood:
                return settings | {"exact_likelihood": True}
            settings |= {"mc_num": options.mc_num or DEFAULT_MC_NUM, "cfg_scale": likelihood_guidance(options, family)}
            if block_length := likelihood_block_length(options, family):
                settings["block_length"] = block_length
        return settings

    def check_weights(self) -> None:
        if not self._live:
            self._note(f"Checking the weights of {self.name}")
            check_weights(self.checkpoint)

    def load(self) -> Runner:
        checkpoint, options = self.checkpoint, self._options
        if self._live:
            make_denoiser = partial(self._live.make_denoiser, checkpoint)
            engine = LocalEngine(checkpoint, self.placements[0], make_denoiser, options.batch_size)
            engine.measured_devices = ()  # The memory is the trainer's too, and so is the GPU's counter of its peak.
            return engine
        self._note(f"Loading the weights on {', '.join(map(str, self.placements))}")
        return open_runner(checkpoint, options, self.placements, self._loader, alone=self._alone)

    def describe(self) -> dict[str, Any]:
        checkpoint, placement = self.checkpoint, self.placements[0]  # All replicas have one dtype.
        return {
            "name": self.name,
            "path": str(checkpoint.source.folder),
            "family": self.family.name,
            "revision": checkpoint.source.revision,
            "digest": checkpoint.digest,
            "dtype": placement.dtype_name,
            "load_in_4bit": placement.load_in_4bit,
            "max_length": self.max_length,
            **checkpoint.origins,
        }

    def describe_adaptor(self) -> dict[str, Any] | None:
        return self.checkpoint.adaptor.describe() if self.checkpoint.adaptor else None

    def describe_work(self, requests: Sequence[Request]) -> str:
        passes = sum(request.most_passes for request in requests)
        has_sampler = any(isinstance(request, Generation) and request.sampling.sampler for request in requests)
        bound = ", if the sampler commits one token a pass" if has_sampler else " or fewer"
        return f"{len(requests):,} requests, in {passes:,} forward passes{bound}"

    def fingerprint(self) -> dict[str, Any]:
        checkpoint, placement = self.checkpoint, self.placements[0]
        return {
            "model": checkpoint.digest,
            "adaptor": checkpoint.adaptor and checkpoint.adaptor.digest,
            "tokenizer": checkpoint.tokenizer.digest,
            "family": checkpoint.reading,
            "dtype": placement.dtype_name,
            "load_in_4bit": placement.load_in_4bit,
        }

    def algorithm_versions(self) -> dict[str, int]:
        return algorithm_versions(self.checkpoint, self.placements[0])


def algorithm_versions(checkpoint: Checkpoint, placement: Placement | None = None) -> dict[str, int]:
    """With any correction that changes an answer, raise the version for the checkpoints that it concerns."""
    # Generation 2: DiffuCoder's padding token ends a reply.
    # Generation 3: with weights of fewer than 32 bits, the head's output is float32.
    # Likelihood 2: the same, and the choices of a document share their random order.
    is_narrow = placement is not None and placement.dtype != torch.float32
    return {"generation": 3 if is_narrow else 2 if checkpoint.padding_ids else 1, "likelihood": 2}
