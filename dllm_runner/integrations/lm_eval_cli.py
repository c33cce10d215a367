"""lm-eval's own command line, with our model behind the names in `model_args.DEFAULTS`."""

import argparse
import logging
import sys
from pathlib import Path
from typing import Any

import xxhash
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.evaluator import simple_evaluate
from lm_eval.utils import setup_logging, simple_parse_args_string

from dllm_runner.distributed.coordinator import coordinated
from dllm_runner.distributed.store import current_launch
from dllm_runner.distributed.worker import identity
from dllm_runner.errors import UserError
from dllm_runner.integrations.model_args import DEFAULTS, check_claims, switch, translate
from dllm_runner.lm_eval_internals import (
    BUILTIN_TASKS,
    Entry,
    HarnessCLI,
    TaskIndex,
    evaluating_with,
    indexing_tasks_with,
)
from dllm_runner.option_types import Trait
from dllm_runner.options import names_with
from dllm_runner.patching import patched
from dllm_runner.prompts.lm import DiffusionLM
from dllm_runner.prompts.responder import DistributedResponder
from dllm_runner.prompts.settings import LENGTH_NAMES, ignored_arguments
from dllm_runner.tasks.catalog.index import OWN_TASKS, builtin_index

logger = logging.getLogger(__name__)
_PLAIN_OWN_TASKS = (OWN_TASKS / "gsm8k", OWN_TASKS / "letter")  # Those that need nothing but lm-eval.


def run_lm_eval_cli(words: list[str]) -> None:
    cli = HarnessCLI()
    with patched(sys, argv=["dllm-eval harness", *words]):
        arguments = cli.parse_args()
    setup_logging()
    with indexing_tasks_with(_index):
        if arguments.command == "run":
            typed = _typed_flags(arguments)
            arguments.model = typed.get("model", "dllm")
            if arguments.model in DEFAULTS:
                _evaluate_on_first_rank(cli, arguments, typed)
                return
        cli.execute(arguments)


def _typed_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Later, a flag that was left out cannot be told from one that was given its default, such as `cuda:0`."""
    try:
        from_file = EvaluatorConfig.load_yaml_config(arguments.config) if arguments.config else {}
    except (OSError, TypeError, ValueError) as error:
        raise UserError(f"{error}. Check --config.") from error
    return {name: value for flags in (from_file, vars(arguments)) for name, value in flags.items() if value is not None}


@coordinated
def _evaluate_on_first_rank(cli: HarnessCLI, arguments: argparse.Namespace, typed: dict[str, Any]) -> dict[str, Any]:
    """lm-eval runs on one rank, since its own sharding changes few-shot prompts and pads the repeats."""
    began = False

    def evaluate_ours(**call: Any) -> dict[str, Any]:
        nonlocal began
        began, name = True, call["model"]
        model = CommandLineLM(call, typed)
        if call["use_cache"]:  # lm-eval's key has neither the model nor its settings.
            call["use_cache"] += f"_{model.digest}"
        if not call["model_args"].keys() & {"model", "pretrained"}:  # Or its output gets a random name.
            call["model_args"] = {"model": model.options.model or model.options.adaptor} | call["model_args"]
        results = simple_evaluate(**call | {"model": model})
        results["config"] |= {"model": name, "device": str(model.device), "batch_size": model.batch_size}
        return results

    try:
        with evaluating_with(evaluate_ours):
            cli.execute(arguments)
    except ValueError as error:
        if began or isinstance(error, UserError):
            raise
        raise UserError(f"{str(error).rstrip('.')}. See `dllm-eval harness run --help`.") from error
    return {}


class CommandLineLM(DiffusionLM):
    """The model, made from the arguments of lm-eval's call to `simple_evaluate`, and the flags that were typed."""

    _responder_class = DistributedResponder

    def __init__(self, call: dict[str, Any], typed: dict[str, Any]) -> None:
        arguments, chat = call["model_args"], call["apply_chat_template"]
        if isinstance(chat, str) and chat != "default":
            raise UserError(f"Templates have no names here. For {chat}, put chat_template=FILE in --model_args.")
        options = _defaults(call) | _flag_options(call, typed) | translate(call["model"], arguments)
        if switch(options, "apply_chat_template") not in (None, bool(chat)):
            raise UserError("lm-eval applies the chat template. Use its --apply_chat_template, not model_args.")
        super().__init__(**options | {"apply_chat_template": bool(chat)})
        check_claims(arguments, self._checkpoint, bool(chat))
        self._checks_greedy = switch(arguments, "is_check_greedy") is not False
        if not self._checks_greedy:
            logger.warning("With is_check_greedy=False, metrics that need it, such as LAMBADA's accuracy, are 0.")
        self.batch_size = self.options.batch_size or "auto"
        if self.options.batch_size:
            logger.warning("The batch size changes no answer here. It is usually faster to leave it out.")

    @property
    def digest(self) -> str:
        neutral = names_with(Trait.NEUTRAL)
        settings = {name: value for name, value in self.options.given().items() if name not in neutral}
        parts = (identity(self._checkpoint), self._placement.dtype_name, settings, self._checks_greedy)
        return xxhash.xxh3_64_hexdigest(repr(parts).encode())


def _defaults(call: dict[str, Any]) -> dict[str, Any]:
    """The model name's, less what `--gen_kwargs` sets, which reaches the model with each request."""
    asked = call["gen_kwargs"] or {}
    asked = simple_parse_args_string(asked) if isinstance(asked, str) else asked
    if ignored := ignored_arguments(asked):
        raise UserError(f"A diffusion model has no use for {', '.join(ignored)}. Take it out of --gen_kwargs.")
    replaced = {"max_new_tokens" if name in LENGTH_NAMES else name for name in asked}
    replaced |= {"temperature"} if asked.get("do_sample") is False else set()
    return {name: value for name, value in DEFAULTS[call["model"]].items() if name not in replaced}


def _flag_options(call: dict[str, Any], typed: dict[str, Any]) -> dict[str, Any]:
    batch_size, device = str(typed.get("batch_size", "auto")), typed.get("device")
    return {
        "batch_size": call["max_batch_size"] if batch_size.startswith("auto") else batch_size,
        # As in lm-eval, a launcher's ranks each take their own GPU.
        "device": "cuda" if device == "cuda:0" and current_launch() else device,
        "seed": call["torch_random_seed"] if "seed" in typed else None,
    }


def _index(folder: Path) -> dict[str, Entry]:
    """Spares the half minute that lm-eval takes to parse its own task files, and adds ours."""
    return builtin_index() | TaskIndex.build(_PLAIN_OWN_TASKS) if folder == BUILTIN_TASKS else TaskIndex.build([folder])
