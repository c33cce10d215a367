"""A sweep's recipe.yaml, which holds the sweep's options and what it varied, so that `sweep --recipe` repeats it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from dllm_runner.atomic import replacing
from dllm_runner.options import SPECS, Options, names_with
from dllm_runner.options.declaring import SetBy, Trait
from dllm_runner.options.recipes.reading import PER_TASK, RUN_WIDE, Recipe, absolute
from dllm_runner.options.settings import Layer, resolve
from dllm_runner.results.folder import RECIPE
from dllm_runner.results.secrecy import is_address, storable_address
from dllm_runner.run.recipe_layers import apply_recipe
from dllm_runner.run.run_recipe import backend_flags
from dllm_runner.run.sweep_grid import Grid

_COMMAND = f"# dllm-eval sweep --recipe {RECIPE}"


def with_options_of_varied(options: Options, recipe: Recipe, grid: Grid) -> Options:
    """Adds the recipe's options that go with the models or the samplers that the recipe varies.

    A run takes a varied model or sampler for the user's own, and would drop the recipe's adaptor or `sampler_args`.
    """
    names = [*names_with(Trait.CHECKPOINT)] if "model" in recipe.vary and "model" in grid.axes else []
    names += ["sampler_args"] if "sampler" in recipe.vary and "sampler" not in recipe.options else []
    return resolve(options, Layer(SetBy.RECIPE, {name: recipe.options.get(name) for name in names}))


def write_sweep_recipe(folder: Path, options: Options, recipe: Recipe, grid: Grid, y_max: float | None) -> str | None:
    """Writes recipe.yaml, unless that would replace a file of the user's. In that case, returns the reason."""
    path = folder / RECIPE
    if path.resolve() in recipe.files:
        return f"{path} is left as it is, since this sweep reads it."
    if path.exists() and not path.read_bytes().startswith(_COMMAND.encode()):
        return f"{path} is left as it is, since no sweep wrote it. To get this sweep's recipe, move it and resume."

    # The user's recipe is copied in and not included, since its entries would then beat the user's own options.
    model = grid.axes.get("model", [options.model])[0]
    applied = apply_recipe(replace(options, model=model, in_sweep=True), recipe)
    general = applied.general_options.explicit() | {"tasks": applied.names}
    url = storable_address(str(general.pop("model"))) if is_address(general.get("model")) else None

    def stored(values: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
        return {name: absolute(name, values[name]) for name in names if name in values and name not in grid.axes}

    content = {
        "description": f"Repeats a sweep of {', '.join([*grid.axes, *['samplers'] * bool(grid.curves)])}",
        "defaults_version": applied.options.defaults_version,
        "vary": {
            name: [absolute(name, value) if name in SPECS else value for value in values]
            for name, values in grid.axes.items()
        },
        "curves": [[absolute("sampler", sampler), *arguments] for sampler, *arguments in grid.curves],
        "y_max": y_max,
        "options": stored(general, (*RUN_WIDE, *PER_TASK)),
        "tasks": {
            task: stored(applied.with_entry(entry.options).explicit(), tuple(entry.options))
            for task, entry in recipe.entries.items()
        },
    }
    with replacing(path) as file:
        file.write(f"{_COMMAND}{backend_flags(options, url)} --output ANOTHER_FOLDER\n")
        written = {key: value for key, value in content.items() if value}
        yaml.safe_dump(written, file, sort_keys=False, allow_unicode=True)
    return None
