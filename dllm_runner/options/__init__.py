"""Declares every option once. The flags, Transformer Lab's forms and the options page are generated from this file.

An option that a recipe, the model or a task can decide is None until `settings.resolve` fills it in.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.families import FAMILIES
from dllm_runner.options.declaring import OFF, Choice, Kind, SetBy, Spec, Trait, Tuning

# These limits only catch typing mistakes. Published runs use canvases of up to 1,280 tokens, and 128 samples.
MAX_CANVAS = 32_768
MAX_DRAWS = 65_536
MAX_LENGTH = 1_048_576
MAX_PROMPT_CHARACTERS = 8_388_608
EIGHT_BITS = ("float8", "int8")
DEFAULTS_VERSION = 2  # Raise this when a changed default changes a score, and add the old default to `upgrade.py`.


def _option(
    section: str, usual: Trait, kind: Kind, description: str, traits: Trait = Trait.NONE, **details: Any
) -> Any:
    spec = Spec(section=section, kind=kind, help=description, traits=usual | traits, **details)
    return field(default=spec.default, metadata={"spec": spec})


# One helper for each section. It gives the traits that all of the section's options have.
_model = partial(_option, "Model", Trait.RECIPE | Trait.MODEL | Trait.REPLICA)
# A backend can run code and send prompts away, so no recipe may set one.
_backend = partial(_option, "Model", Trait.NONE)
_tasks = partial(_option, "Tasks", Trait.NONE)
_prompts = partial(_option, "Prompts", Trait.NONE)
_decoding = partial(_option, "Decoding", Trait.PER_TASK | Trait.MODEL | Trait.SWEEP)
_scoring = partial(_option, "Scoring", Trait.NONE)
_hardware = partial(_option, "Hardware", Trait.MODEL | Trait.REPLICA)
_run = partial(_option, "Run", Trait.NONE)
_tracking = partial(_option, "Tracking", Trait.NEUTRAL)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of a run.

    Values are parsed and checked on construction, so they may be text from a flag or a form.
    """

    # fmt: off
    model: str | None = _model(
        "text", "A model folder, a Hub id or a server's address. Given an adaptor's folder, its base model is found.",
        Trait.COMMON | Trait.CHECKPOINT | Trait.PATH | Trait.ANY_BACKEND | Trait.SWEEP,
    )
    adaptor: str | None = _model(
        "text", "A PEFT LoRA adaptor: a folder or Hub id.",
        Trait.COMMON | Trait.CHECKPOINT | Trait.PATH | Trait.WEIGHTS | Trait.SWEEP, unset="none",
    )
    revision: str | None = _model(
        "text", "The model's branch, tag or commit on the Hub.",
        Trait.CHECKPOINT | Trait.WEIGHTS | Trait.FIXED_ON_LOADING, unset="main",
    )
    model_type: str = _model(
        "choice", "The model's family. auto detects the family. Naming the wrong one is an error.",
        Trait.CHECKPOINT, default="auto", choices=("auto", *FAMILIES),
    )
    max_length: int | None = _model(
        "integer", "The most tokens in prompt and reply together. A longer prompt first loses few-shot examples.",
        Trait.FIXED_ON_LOADING, unset="the model's own", minimum=4, maximum=MAX_LENGTH,
    )
    trust_remote_code: bool = _option(
        "Model", Trait.MODEL | Trait.REPLICA | Trait.THIS_CALL,
        "switch", "Run the checkpoint's own Python, with all your rights. Needed only for an unknown model family.",
        default=False,
    )
    mask_token: str | None = _model(
        "token", "The mask token's text or id, where the checkpoint does not name it.",
        Trait.CHECKPOINT | Trait.FIXED_ON_LOADING, unset="the model's own",
    )
    logit_shift: int | None = _model(
        "integer", "For MDLM, BD3LM or a model's own class: 1 if output i predicts position i + 1, and 0 if i.",
        Trait.CHECKPOINT | Trait.FIXED_ON_LOADING, unset="the trainer's, else 0", minimum=0, maximum=1,
    )
    attention: str | None = _model(
        "choice", "With --trust-remote-code: whether a token sees all blocks, or only its own and the earlier ones.",
        Trait.CHECKPOINT | Trait.FIXED_ON_LOADING, unset="full", choices=("full", "block_causal"),
    )
    backend: str | None = _backend(
        "text", "An lm-eval model class to answer in place of our engine: hf, vllm, or your own as FILE.py:CLASS.",
        unset="hf for an autoregressive model",
    )
    backend_args: Mapping[str, Any] | None = _backend(
        "pairs", "The arguments of the backend or of a server, as name=value pairs or JSON.",
        unset="its defaults", title="Backend's arguments",
    )

    tasks: tuple[str, ...] = _tasks(
        "names", "Tasks, groups, suites, globs or files, separated by commas. FILE:loss scores a table's loss.",
        Trait.COMMON | Trait.RECIPE | Trait.PATH, default=(),
    )
    recipe: str | None = _tasks(
        "text", "The name of a paper's settings, or a recipe file. If no tasks are named, all the recipe's tasks run.",
        Trait.COMMON, unset="none",
    )
    include_path: tuple[str, ...] = _tasks(
        "names", "Folders with more task files.", Trait.RECIPE | Trait.PATH | Trait.RESCORING, default=()
    )
    data_dir: str | None = _tasks(
        "text", "A folder that holds data sets in subfolders ORG/NAME. It is searched before the Hub.",
        Trait.RECIPE | Trait.PATH | Trait.RESCORING, unset="none",
    )
    question_column: str = _tasks(
        "text", "In your own table of questions, the column of questions.",
        Trait.RECIPE | Trait.FIXED_ON_LOADING | Trait.RESCORING, default="question",
    )
    answer_column: str = _tasks(
        "text", "In your own table of questions, the column of answers.",
        Trait.RECIPE | Trait.FIXED_ON_LOADING | Trait.RESCORING, default="answer",
    )
    choice_columns: tuple[str, ...] = _tasks(
        "names", "In your own table of questions, the column that lists the choices, or one column for each choice.",
        Trait.RECIPE | Trait.FIXED_ON_LOADING, default=(), unset="choices, or A, B and so on",
    )
    reversal_pairs: str | None = _tasks(
        "text", "For the reversal tasks: a CSV or JSON file with the columns first and second.",
        Trait.RECIPE | Trait.PATH | Trait.RESCORING, unset="none",
    )
    limit: int | float | None = _tasks(
        "amount", "Score only each task's first documents: a count such as 50, or a fraction such as 0.1.",
        Trait.COMMON | Trait.RECIPE, unset="everything", minimum=1e-9,
    )
    max_samples: int | None = _tasks(
        "integer", "Score at most this many documents of each task, chosen at random with the seed.",
        Trait.RECIPE, unset="off", minimum=1,
    )

    num_fewshot: int | None = _prompts(
        "integer", "Worked examples before each question.",
        Trait.COMMON | Trait.PER_TASK | Trait.SWEEP | Trait.FIXED_ON_LOADING, unset="the task's own", minimum=0,
        maximum=1024, title="Few-shot examples",
    )
    apply_chat_template: bool | None = _prompts(
        "switch", "Present each prompt as a chat message.",
        Trait.COMMON | Trait.PER_TASK | Trait.SWEEP | Trait.MODEL | Trait.ANY_BACKEND, unset="on for chat models",
    )
    fewshot_as_multiturn: bool | None = _prompts(
        "switch", "With the chat template, show each few-shot example as its own user and assistant turns.",
        Trait.PER_TASK | Trait.SWEEP, unset="on",
    )
    system_instruction: str | None = _prompts(
        "text", "A system message before each prompt.", Trait.PER_TASK | Trait.SWEEP, unset="none"
    )
    enable_thinking: bool | None = _prompts(
        "switch", "Let the model think before it answers, if its chat template can turn thinking on and off.",
        Trait.PER_TASK | Trait.SWEEP | Trait.MODEL, unset="off for MDLM, BD3LM and Nemotron, else the template's own",
    )
    chat_template: str | None = _prompts(
        "text", "A Jinja file to use as the chat template.",
        Trait.RECIPE | Trait.PATH | Trait.MODEL | Trait.FIXED_ON_LOADING, unset="the model's own",
    )

    max_new_tokens: int | None = _decoding(
        "integer", "The longest reply, in tokens. The model starts from this many blanks, and fills them in.",
        Trait.COMMON | Trait.ANY_BACKEND, unset="the task's, else 256 or more", minimum=1, maximum=MAX_CANVAS,
    )
    steps: int | None = _decoding(
        "integer", "How many passes fill in the reply. Fewer is faster, and usually less accurate.",
        Trait.COMMON | Trait.PARALLELISM, unset="one per token", minimum=1, maximum=MAX_CANVAS,
    )
    block_length: int | None = _decoding(
        "integer", "The reply is filled in blocks of this many tokens, from left to right.",
        Trait.COMMON, unset="32; 4 for SDAR and Stable-DiffCoder; one block for plain Dream and MDLM",
        minimum=1, maximum=MAX_CANVAS,
    )
    mode: str | None = _decoding(
        "choice", "For Nemotron: decode by diffusion, one token at a time, or by diffusion drafts that are verified.",
        Trait.FAMILY, unset="diffusion", choices=("diffusion", "autoregressive", "self_speculation"),
        aliases={"ar": "autoregressive", "self-speculation": "self_speculation"},
    )
    sub_block_length: int | None = _decoding(
        "integer", "For Fast-dLLM v2: each block is filled in parts of this many tokens, from left to right.",
        Trait.FAMILY, unset="8", minimum=1, maximum=MAX_CANVAS,
    )
    until: tuple[str, ...] | None = _decoding(
        "strings", r'Stop strings: one string, in which \n is a newline, or a JSON list such as ["\n\n", "Q:"].',
        Trait.ANY_BACKEND, unset="the task's own",
    )
    temperature: float | None = _decoding(
        "number", "How random replies are. 0 always picks the likeliest token, and higher values vary more.",
        Trait.COMMON | Trait.SWITCHES_OFF | Trait.ANY_BACKEND,
        unset="0.1 for Dream's chat models; else the task's, or 0", minimum=0, maximum=100,
    )
    top_p: float | None = _decoding(
        "number", "Pick only among the likeliest tokens that together have this probability.",
        Trait.ANY_BACKEND, unset="the task's, else 0.95 for Dream and 1 for the others", minimum=0, maximum=1,
    )
    top_k: int | None = _decoding(
        "integer", "Pick only among this many of the likeliest tokens. 0 means all tokens.",
        Trait.SWITCHES_OFF | Trait.ANY_BACKEND, unset="the task's, else 0", minimum=0,
    )
    cfg_scale: float | None = _decoding(
        "number", "Extra weight on the prompt (classifier-free guidance). Above 0, a run takes twice as long.",
        Trait.SWITCHES_OFF, unset="0", minimum=0, maximum=100, title="CFG scale",
    )
    remasking: str | None = _decoding(
        "choice", "The rule that decides which masks are filled first.",
        unset="entropy for Dream, else low_confidence", choices=("low_confidence", "entropy", "topk_margin", "random"),
        aliases={"maskgit_plus": "low_confidence", "origin": "random"},
    )
    logits_eos_inf: bool | None = _decoding(
        "switch", "Never produce the end-of-text token.", unset="off", title="Forbid EOS"
    )
    confidence_eos_eot_inf: bool | None = _decoding(
        "switch", "Commit end-of-text and end-of-turn tokens last.", unset="off", title="Delay EOS"
    )
    threshold: float | None = _decoding(
        "number", "Approximate: each step commits all tokens at least this probable. Try 0.9; LLaDA2 has its own.",
        Trait.COMMON | Trait.APPROXIMATE | Trait.PARALLELISM | Trait.SWITCHES_OFF,
        unset="off", minimum=0, maximum=1,
    )
    factor: float | None = _decoding(
        "number", "Approximate: each step commits the n likeliest tokens, for the largest n with "
        "(n + 1)(1 - p) <= factor, where p is the lowest of their probabilities.",
        Trait.APPROXIMATE | Trait.PARALLELISM | Trait.SWITCHES_OFF, unset="off", minimum=0, maximum=1000,
    )
    cache: str | None = _decoding(
        "choice", "Approximate: reuse the keys and values before the current block (prefix), or on both sides (dual).",
        Trait.COMMON | Trait.APPROXIMATE | Trait.SWITCHES_OFF, unset="none", choices=("none", "prefix", "dual"),
    )
    editing_threshold: float | None = _decoding(
        "number", "For LLaDA2.1 and 2.2: replace a token of the block when another is more probable than this.",
        Trait.FAMILY, unset="0.9; 0 for LLaDA2.2", minimum=0, maximum=1,
    )
    max_post_steps: int | None = _decoding(
        "integer", "For LLaDA2.1 and 2.2: the most passes spent on editing a block that has no masks left.",
        Trait.FAMILY, unset="16", minimum=0, maximum=MAX_CANVAS,
    )
    entropy_bound: float | None = _decoding(
        "number", "For DiffusionGemma: the most total entropy of the tokens that one step keeps.",
        Trait.FAMILY, unset="the model's own", minimum=0,
    )
    t_max: float | None = _decoding(
        "number", "For DiffusionGemma: the temperature of a block's first step.",
        Trait.FAMILY, unset="the model's own", minimum=0.001, maximum=100,
    )
    t_min: float | None = _decoding(
        "number", "For DiffusionGemma: the temperature falls from t_max towards this value over a block's steps.",
        Trait.FAMILY, unset="the model's own", minimum=0, maximum=100,
    )
    stability_threshold: int | None = _decoding(
        "integer", "For DiffusionGemma: a block is stable once it has not changed for this many steps.",
        Trait.FAMILY, unset="the model's own", minimum=0,
    )
    confidence_threshold: float | None = _decoding(
        "number", "For DiffusionGemma: a stable block ends when its mean entropy is below this.",
        Trait.FAMILY, unset="the model's own", minimum=0,
    )
    sampler: str | None = _decoding(
        "function", "Another way to decode: a name from `dllm-eval samplers`, or your own as FILE.py:NAME.",
        Trait.COMMON | Trait.APPROXIMATE | Trait.SWITCHES_OFF, unset="the published algorithm",
    )
    sampler_args: Mapping[str, Any] | None = _decoding(
        "pairs", "The sampler's arguments, as name=value pairs or JSON.",
        unset="its defaults", title="Sampler's arguments",
    )

    mc_num: int | None = _scoring(
        "integer",
        "For choices, loss and perplexity: the most Monte Carlo samples per answer. More is slower and more precise.",
        Trait.PER_TASK | Trait.SWEEP | Trait.MODEL, unset="128; 16 for a loss", minimum=1, maximum=MAX_DRAWS,
        title="Monte Carlo samples",
    )
    first_token_score: bool | None = _scoring(
        "switch",
        "Approximate: score only a choice's first token, with its other tokens unmasked, as Fast-dLLM v2 does.",
        Trait.PER_TASK | Trait.SWEEP | Trait.MODEL | Trait.APPROXIMATE, unset="off",
    )
    repeats: int | None = _scoring(
        "integer", "How many replies each document gets, for pass@k and a majority vote. Set a temperature too.",
        Trait.PER_TASK | Trait.FIXED_ON_LOADING | Trait.RESCORING, unset="the task's, else 1", minimum=1,
        maximum=MAX_DRAWS,
    )
    primary_metric: str | None = _scoring(
        "text", "The headline metric, such as acc_norm, or `first` for the one that lm-eval lists first.",
        Trait.PER_TASK | Trait.RESCORING, unset="the metric that measures the task best",
    )
    think_end_token: str | None = _scoring(
        "text", "The text that ends a reply's thinking. Scoring and stop strings apply only to what follows.",
        Trait.PER_TASK | Trait.MODEL | Trait.RESCORING | Trait.ANY_BACKEND,
        unset="the chat template's, and the usual ones such as </think>",
    )
    allow_code_execution: bool = _scoring(
        "switch", "Let tasks run code that the model wrote.",
        Trait.COMMON | Trait.RESCORING | Trait.THIS_CALL | Trait.NEUTRAL, default=False,
    )
    sandbox: str = _scoring(
        "choice", "What confines generated code. auto is bubblewrap, else landlock. A subprocess can reach your files.",
        Trait.RESCORING | Trait.THIS_CALL, default="auto", choices=("auto", "bubblewrap", "landlock", "subprocess"),
    )
    judge_url: str | None = _scoring(
        "text", "For judged tasks: an OpenAI-compatible endpoint. Its key is read from JUDGE_API_KEY.",
        Trait.RESCORING | Trait.THIS_CALL, unset="none",
    )
    judge_model: str | None = _scoring(
        "text", "For judged tasks: the name of the judge's model.", Trait.RESCORING, unset="none"
    )

    device: str | None = _hardware(
        "text", "cpu, cuda or cuda:N. With several devices, separated by commas, each runs a replica of the model.",
        Trait.WEIGHTS | Trait.NEUTRAL, unset="every GPU, else the CPU",
    )
    ray: str | None = _option(
        "Hardware", Trait.NONE,
        "text", "Run a replica on each GPU of a Ray cluster. Give its HOST:PORT, or auto for this machine's cluster.",
        Trait.WEIGHTS | Trait.NEUTRAL | Trait.THIS_CALL, unset="no cluster",
    )
    dtype: str = _hardware(
        "choice", "The weights' type. auto is 16 bits on a GPU, float32 on a CPU. float8 and int8 are approximate.",
        Trait.RECIPE | Trait.WEIGHTS, default="auto", choices=("auto", "float32", "bfloat16", "float16", *EIGHT_BITS),
        aliases={"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp8": "float8"},
    )
    model_parallel: bool = _hardware(
        "switch", "Spread one model over the devices, instead of a replica on each. Not for BERT-style models.",
        Trait.WEIGHTS | Trait.NEUTRAL, default=False,
    )
    load_in_4bit: bool | None = _hardware(
        "switch", "Quantise the base model as QLoRA trainers do (NF4), and leave the adaptor unmerged.",
        Trait.RECIPE | Trait.WEIGHTS | Trait.FIXED_ON_LOADING, unset="off", title="Load in 4-bit",
    )
    batch_size: int | None = _hardware(
        "integer", "The most sequences in one forward pass. The batch size changes no answer.",
        Trait.SWEEP | Trait.NEUTRAL, unset="automatic", minimum=1, aliases={"auto": ""},
    )
    experimental: tuple[str, ...] = _hardware(
        "names", "Speed-ups for a GPU that have not been run on one yet: graphs, overlap, or both.",
        Trait.WEIGHTS | Trait.NEUTRAL, default=(),
    )

    output: str | None = _run(
        "text", "The run folder. A run that names the same folder again resumes.",
        Trait.COMMON | Trait.RESCORING | Trait.THIS_CALL | Trait.NEUTRAL,
    )
    overwrite: bool = _run(
        "switch", "Discard the run that is in the folder, and start afresh.",
        Trait.RESCORING | Trait.THIS_CALL | Trait.NEUTRAL, default=False,
    )
    seed: int | None = _run(
        "integer", "The seed for sampling, Monte Carlo samples and max_samples. It never changes a prompt.",
        Trait.RECIPE | Trait.MODEL | Trait.SWEEP | Trait.ANY_BACKEND, unset="0", minimum=0, maximum=2**32 - 1,
    )
    fail_on_error: bool = _run(
        "switch", "Stop at the first task that fails.", Trait.RESCORING | Trait.THIS_CALL | Trait.NEUTRAL, default=False
    )
    show_progress: bool = _run(
        "switch", "Print each document's result as it comes. Without it, a command prints only its warnings and final "
        "scores, and Python prints nothing.",
        Trait.MODEL | Trait.RESCORING | Trait.THIS_CALL | Trait.NEUTRAL | Trait.ANY_BACKEND, default=True,
    )

    history_csv: str | None = _tracking("text", "A CSV file that gets a row of scores for each run.", unset="none")
    tensorboard_dir: str | None = _tracking(
        "text", "A TensorBoard log folder, for the scores, the settings and some samples.", unset="none"
    )
    wandb_project: str | None = _tracking(
        "text", "A Weights & Biases project, for the scores, the settings and some samples.", unset="none"
    )
    training_step: int | None = _tracking(
        "integer", "The model's training step: the x-axis in the history, TensorBoard and Weights & Biases.",
        unset="none", minimum=0,
    )
    # fmt: on

    # The remaining fields are not options.
    choices: Mapping[str, Choice] = field(default_factory=dict, hash=False)  # For each option that is set, who set it.
    tuning: Tuning | None = None  # What the model was trained to read, if the caller knows more than its files say.
    in_sweep: bool = False  # Whether these are one setting of a sweep. Only a sweep takes a recipe that has `vary`.
    defaults_version: int = DEFAULTS_VERSION  # Lower when a run from an earlier release is resumed or repeated.

    def __post_init__(self) -> None:
        choices = {}
        for name, spec in SPECS.items():
            typed, choice = getattr(self, name), self.choices.get(name)
            value = spec.parse(name, typed)
            object.__setattr__(self, name, value)
            if choice and value == (spec.default if choice.value == OFF else choice.value) and not spec.is_off(typed):
                choices[name] = choice
            elif spec.is_off(typed) or value != spec.default:  # The value came from the constructor or `replace`.
                choices[name] = Choice(OFF if spec.is_off(typed) else value, SetBy.USER)
        object.__setattr__(self, "choices", choices)

    @classmethod
    def parse(cls, values: dict[str, Any]) -> "Options":
        """Builds options from a user's names and values. A default that is spelled out, like `auto`, beats a recipe."""
        for name in values:
            if name not in SPECS:
                raise UserError(f"Unknown option {name!r}.{did_you_mean(name, SPECS)} See `dllm-eval run --help-all`.")
        spelled_out = {name: Choice(OFF, SetBy.USER) for name in names_with(Trait.RECIPE) if values.get(name)}
        return cls(**values, choices=spelled_out)

    def locate_dataset(self, name: str) -> str:
        """A data set's folder under `data_dir`, or else its name on the Hub."""
        local = Path(self.data_dir or "").expanduser() / name
        return str(local.resolve()) if self.data_dir and local.is_dir() else name

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {name: value for name, spec in SPECS.items() if (value := getattr(self, name)) != spec.default}

    def explicit(self) -> dict[str, Any]:
        """The options that are set, including those set to `off`."""
        off = (name for name in sorted(self.choices) if self.is_off(name))
        return self.given() | {name: SPECS[name].default or OFF for name in off}

    def is_off(self, name: str) -> bool:
        return name in self.choices and self.choices[name].value == OFF

    def set_by(self, name: str) -> SetBy:
        return self.choices[name].set_by if name in self.choices else SetBy.DEFAULT


SPECS: dict[str, Spec] = {option.name: option.metadata["spec"] for option in fields(Options) if option.metadata}


def names_with(trait: Trait) -> tuple[str, ...]:
    """The options that have this trait, or any of these."""
    return tuple(name for name, spec in SPECS.items() if spec.traits & trait)


def is_approximate(settings: Mapping[str, Any]) -> bool:
    """Whether any of these settings trades the exact result for speed, or may do so, as a user's own backend may."""
    is_set = (settings.get(name) not in (None, "none") for name in names_with(Trait.APPROXIMATE))
    return any(is_set) or settings.get("dtype") in EIGHT_BITS or "backend_digest" in settings
