"""The options that `generate` takes. They have their own module so that --help does not wait for torch."""

from dllm_runner.errors import UserError
from dllm_runner.options import Options, names_with
from dllm_runner.options.declaring import Trait

_FOR_LIKELIHOODS = ("mc_num", "first_token_score")
FOR_A_PROMPT = (
    *(name for name in names_with(Trait.MODEL) if name not in _FOR_LIKELIHOODS),
    *("backend", "backend_args", "recipe", "system_instruction", "repeats"),
)
# A task's document needs whatever shapes its prompt, and whatever the task cannot be loaded without.
FOR_A_DOCUMENT = (
    *FOR_A_PROMPT,
    *("include_path", "data_dir", "question_column", "answer_column", "choice_columns", "reversal_pairs"),
    *("num_fewshot", "fewshot_as_multiturn", "allow_code_execution", "sandbox", "judge_url", "judge_model"),
)


def refuse_ignored_options(options: Options) -> None:
    ignored = [name for name in options.given() if name not in (*FOR_A_DOCUMENT, "tasks")]
    if ignored:
        raise UserError(
            f"generate runs one replica, scores nothing and keeps no run, so it has no use for {', '.join(ignored)}. "
            "Leave that out, or run an evaluation."
        )
    if not options.tasks and (ignored := [name for name in options.given() if name not in FOR_A_PROMPT]):
        raise UserError(
            f"generate uses {', '.join(ignored)} only for a task's document. Leave that out, or pass --task."
        )
