"""lm-eval's own command line, with our model behind the names in `model_args.DEFAULTS`."""

import argparse
import dataclasses
import logging
import sys
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from lm_eval.api.instance import Instance
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.evaluator import simple_evaluate
from lm_eval.utils import setup_logging, simple_parse_args_string

from dllm_runner.engine.replicas.coordinator import coordinated
from dllm_runner.engine.replicas.launcher import current_launch
from dllm_runner.engine.replicas.replica import identity_of
from dllm_runner.engine.task_settings import LENGTH_NAMES, ignored_arguments
from dllm_runner.errors import UserError
from dllm_runner.integrations import fast_dllm
from dllm_runner.integrations.lm_eval_model import DiffusionLM
from dllm_runner.integrations.model_args import DEFAULTS, check_claims, switch, translate
from dllm_runner.lm_eval_internals import (
    BUILTIN_TASKS,
    Entry,
    HarnessCLI,
    TaskIndex,
    configuring_tasks_with,
    evaluating_with,
    indexing_tasks_with,
)
from dllm_runner.options import SPECS, names_with
from dllm_runner.options.declaring import Trait
from dllm_runner.patching import patched
from dllm_runner.samplers.loading import load_sampler
from dllm_runner.scoring.code.builtin import builtin_code_defused
from dllm_runner.scoring.code.graders import confined
from dllm_runner.scoring.standard_errors import quick_standard_errors
from dllm_runner.tasks.catalog.index import OWN_TASKS, builtin_index
from dllm_runner.tasks.data import loading_data, without_script

logger = logging.getLogger(__name__)
_PLAIN_OWN_TASKS = (OWN_TASKS / "gsm8k", OWN_TASKS / "letter")  # Our tasks that plain lm-eval can run.


def run_lm_eval_cli(words: list[str]) -> None:
    ours = argparse.ArgumentParser("dllm-eval harness", add_help=False, allow_abbrev=False)
    ours.add_argument("--sandbox", choices=SPECS["sandbox"].choices, default="auto")
    own_flags, words = ours.parse_known_args(words)
    cli = HarnessCLI()
    with patched(sys, argv=["dllm-eval harness", *words]):
        arguments = cli.parse_args()
    setup_logging()
    typed = _typed_flags(arguments) if arguments.command == "run" else {}
    prepare = partial(_prepared, own_flags.sandbox, bool(typed.get("confirm_run_unsafe_code")))
    with indexing_tasks_with(_index), builtin_code_defused(), configuring_tasks_with(prepare), loading_data():
        if arguments.command == "run":
            arguments.model = typed.get("model", "dllm")
            if arguments.model in DEFAULTS:
                _evaluate_on_first_rank(cli, arguments, typed)
                return
        cli.execute(arguments)


def _prepared(kind: str, consent: bool, config: dict[str, Any]) -> dict[str, Any]:
    """The task's config with its graders in the sandbox, which its `metadata` records."""
    if config.get("dataset_path"):
        config = without_script(config) | config
    try:
        config, sandbox = confined(config, kind, consent=consent, consent_flag="--confirm_run_unsafe_code")
    except UserError as error:
        raise UserError(f"{config['task']}: {error}") from error
    if not sandbox:
        return config
    for warning in sandbox.warnings():
        logger.warning(warning)
    return config | {"metadata": config["metadata"] | {"sandbox": sandbox.kind}}


def _typed_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags that the user typed. After parsing, a flag that was left out looks like one set to its default."""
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
        if call["use_cache"]:  # lm-eval's cache key covers neither the model nor its settings.
            call["use_cache"] += f"_{model.digest}"
        if not call["model_args"].keys() & {"model", "pretrained"}:  # Else lm-eval names its output at random.
            call["model_args"] = {"model": model.options.model or model.options.adaptor} | call["model_args"]
        results = simple_evaluate(**call | {"model": model})
        results["config"] |= {"model": name, "device": str(model.device), "batch_size": model.batch_size}
        return results

    try:
        with evaluating_with(evaluate_ours), quick_standard_errors():
            cli.execute(arguments)
    except ValueError as error:
        if began or isinstance(error, UserError):
            raise
        raise UserError(f"{str(error).rstrip('.')}. See `dllm-eval harness run --help`.") from error
    return {}


class CommandLineLM(DiffusionLM):
    """The model, made from the arguments of lm-eval's call to `simple_evaluate`, and the flags that were typed."""

    _is_alone = False

    def __init__(self, call: dict[str, Any], typed: dict[str, Any]) -> None:
        chat = call["apply_chat_template"]
        self._habits = fast_dllm.habits(call["model"], call["model_args"], bool(chat))
        arguments = fast_dllm.in_our_words(call["model"], call["model_args"], self._habits)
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

    def generate_until(self, requests: list[Instance]) -> list[str]:
        return super().generate_until([self._as_user_turn(r) for r in requests] if self._habits.user_turn else requests)

    def _as_user_turn(self, request: Instance) -> Instance:
        prompt, settings = request.args
        if self._habits.whole_humaneval and str(request.doc.get("task_id")).lower().startswith("humaneval"):
            settings = settings | {"until": []}
        prompt = self.apply_chat_template([{"role": "user", "content": prompt}])
        return dataclasses.replace(request, arguments=(prompt, settings))

    def _is_chat(self, prompt: str) -> bool:
        return hash(prompt) in self._rendered or super()._is_chat(prompt)

    @property
    def digest(self) -> str:
        neutral = names_with(Trait.NEUTRAL)
        settings = {name: value for name, value in self.options.given().items() if name not in neutral}
        if self.options.sampler:
            settings["sampler_digest"] = load_sampler(self.options.sampler).digest
        parts = (identity_of(self._checkpoint), self._placement.dtype_name, settings, self._checks_greedy)
        return xxhash.xxh3_64_hexdigest(f"{parts!r}{self._habits if self._habits.user_turn else ''}".encode())


def _defaults(call: dict[str, Any]) -> dict[str, Any]:
    """The defaults of the `--model` name, without those that `--gen_kwargs` sets for each request."""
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
    """Indexes a folder of tasks. lm-eval's own take half a minute to parse, so they come from our saved index."""
    if folder.resolve() == BUILTIN_TASKS:
        return builtin_index() | TaskIndex.build(_PLAIN_OWN_TASKS)
    return TaskIndex.build([folder])
