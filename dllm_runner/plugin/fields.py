"""The options that a job takes, which are the evaluator's and a few more, and which of them the forms show."""

from dataclasses import replace

from dllm_runner.options import SPECS
from dllm_runner.options.declaring import Spec, Trait
from dllm_runner.options.recipes.reading import recipe_names

AUTO = "auto"  # A switch or a choice cannot be left empty, so this stands for "not set".
NO_RECIPE = "none"
TYPED_TASKS = "predefined_tasks"  # 0.30's task list shows only `tasks` and this key.
IGNORE_DATASET = "ignore_dataset"

# What each choice of Speed sets.
SPEEDS: dict[str, dict[str, object]] = {
    "normal": {},
    "faster": {"threshold": 0.9},
    "fastest": {"threshold": 0.9, "cache": "dual"},
}

# The fields of the app's built-in plugin, which lead the form.
BUILTIN_FIELDS = (
    "model_type", "tasks", "limit", "num_fewshot", "steps", "max_new_tokens", "block_length",
    "cfg_scale", "temperature", "top_p", "mc_num", "apply_chat_template",
)  # fmt: skip

# The forms' fields. Every other option, also one that is added later, goes in More options.
SHOWN = (
    "model", *BUILTIN_FIELDS[:2], TYPED_TASKS, "dataset_name", IGNORE_DATASET, *BUILTIN_FIELDS[2:],
    "adaptor", "recipe", "speed", "compare_with_base", "allow_code_execution", "more_options",
)  # fmt: skip

# A job has its own folder and its own log.
_SET_BY_THE_PLUGIN = ("output", "show_progress")

# The evaluator's options whose help or range is different in the app.
_ADAPTED = {
    "model": replace(SPECS["model"], help="One of the app's models, a Hub id or a folder."),
    "adaptor": replace(SPECS["adaptor"], help="A LoRA adaptor: its name in the app, a Hub id or a folder."),
    # A slider saves 1.0 as 1, which elsewhere means one document.
    "limit": replace(
        SPECS["limit"],
        kind="number",
        title="Limit (1 is 100% of the questions)",
        help="The share of each task's questions to score, from its start: 0.05 is 5%, for a quick try.",
        default=1.0,
        maximum=1,
    ),
    "recipe": replace(
        SPECS["recipe"],
        help="A paper's settings, for the fields that you leave empty. If you pick no tasks, the paper's are run.",
        choices=(NO_RECIPE, *recipe_names()),
        aliases={NO_RECIPE: ""},
        unset="",
    ),
    "steps": replace(SPECS["steps"], maximum=2048),
}

# The options that only the plugin has.
_OWN = {
    TYPED_TASKS: Spec(
        title="Other tasks",
        section="Tasks",
        kind="names",
        help="Tasks that the list lacks: lm-eval names, globs or the paths of task files, separated by commas.",
        default=(),
    ),
    "dataset_name": Spec(
        title="Data set",
        section="Tasks",
        kind="text",
        help="One of the app's data sets, to score as a task. It needs the columns question and answer.",
        unset="none",
    ),
    IGNORE_DATASET: Spec(
        title="Ignore the Dataset tab",
        section="Tasks",
        kind="switch",
        help="The app cannot unpick a data set. Tick this to score the tasks without it.",
        default=False,
    ),
    "speed": Spec(
        section="Decoding",
        kind="choice",
        help="For written replies. faster fills in at once every token that the model is 90% sure of. fastest also "
        "reuses earlier work, and is not for BERT models. Both can change answers, so scores are marked approximate.",
        default="normal",
        choices=tuple(SPEEDS),
    ),
    "compare_with_base": Spec(
        title="Compare with the base",
        traits=Trait.NEUTRAL,
        section="Run",
        kind="switch",
        help="Also score the model without the adaptor, and say whether the adaptor helped.",
        default=False,
    ),
    "more_options": Spec(
        section="Run",
        kind="text",
        help='Any other option, as name=value pairs: max_samples=50 system_instruction="Be brief." They override '
        "the fields above.",
    ),
    "other_tasks": Spec(section="Tasks", kind="names", help="Further tasks.", default=()),
    "dry_run": Spec(
        traits=Trait.NEUTRAL,
        section="Run",
        kind="switch",
        help="Prints the first prompt and estimates time and memory, without scoring.",
        default=False,
    ),
    "resume": Spec(section="Run", kind="text", help="Runs the form of this earlier job, in place of the fields."),
    "recipe_file": Spec(section="Tasks", kind="text", help="The path of a recipe of your own."),
    "compare_with": Spec(
        traits=Trait.NEUTRAL, section="Run", kind="names", help="The ids of earlier jobs to compare with.", default=()
    ),
    "vary": Spec(section="Run", kind="text", help="Makes the job a sweep: threshold=0.5,0.9; cache=none,dual"),
    "checkpoints": Spec(
        section="Run", kind="switch", help="Scores the base and each checkpoint of the training.", default=False
    ),
    "y_max": Spec(
        traits=Trait.NEUTRAL,
        section="Run",
        kind="number",
        help="For a sweep's AUP: the best accuracy of any method, in percent.",
        minimum=1,
        maximum=100,
    ),
}

FIELDS = {name: spec for name, spec in (SPECS | _ADAPTED | _OWN).items() if name not in _SET_BY_THE_PLUGIN}


def title(name: str) -> str:
    return FIELDS[name].title or name.replace("_", " ").capitalize()


def field_titles() -> dict[str, str]:
    """Maps each option that has a field to the field's title, without the help in brackets."""
    return {name: title(name).partition(" (")[0] for name in SHOWN}


def field_name(name: str) -> str:
    return f'"{field_titles()[name]}"'


def is_tristate(spec: Spec) -> bool:
    """Whether a field is a switch or a choice that may be left to the recipe, the task or the model."""
    return spec.kind in ("switch", "choice") and spec.default is None
