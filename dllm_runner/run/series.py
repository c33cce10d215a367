"""What the runs of a sweep, a curve, or an adaptor and its base must have alike."""

from dataclasses import replace

from dllm_runner import upgrade
from dllm_runner.options import Options
from dllm_runner.prompts.needs import Profile
from dllm_runner.recipes.applying import apply_recipe
from dllm_runner.run.model import choose_model


def with_prompts_of(tuned: Options, runs: list[Options]) -> list[Options]:
    """The runs, each asked as the tuned weights are: as a chat model or not, and in their chat template.

    Otherwise the difference between a base and its adaptor would partly be one of prompts.
    """
    model = _profile(tuned)
    reason = f"the tuned weights get the same prompts ({model.tuning.reason})"
    lent = replace(model.tuning, reason=reason, chat_template=model.chat_template)
    keeps_own = upgrade.has_first_defaults(apply_recipe(tuned).options)
    return [run if keeps_own and _profile(run).can_chat else replace(run, tuning=lent) for run in runs]


def _profile(options: Options) -> Profile:
    applied = apply_recipe(options)
    return choose_model(applied, None).profile(applied.options)
