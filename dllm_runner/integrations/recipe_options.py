"""A recipe's settings for one task, for a framework that brings its own prompts and metrics."""

from typing import Any

from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.integrations.responder import MODEL_OPTIONS
from dllm_runner.options import Options
from dllm_runner.run.recipe_layers import apply_recipe


def model_options(values: dict[str, Any]) -> Options:
    """`values` are options, which may include `recipe`, and `recipe_task` to name one of its entries."""
    task = values.get("recipe_task")
    given = Options.parse({name: value for name, value in values.items() if name != "recipe_task"})
    if not given.recipe:
        if task:
            raise UserError("recipe_task names an entry of a recipe. Pass recipe too.")
        return given
    applied = apply_recipe(given)
    recipe = applied.recipe
    if task not in recipe.entries and (task or recipe.entries):
        raise UserError(
            f"recipe_task must be one of the recipe's tasks, not {task!r}.{did_you_mean(str(task), recipe.entries)} "
            f"It has {', '.join(recipe.entries) or 'none'}."
        )
    resolved = applied.with_entry(recipe.entries[task].options if task else {})
    kept = {name: value for name, value in resolved.explicit().items() if name in MODEL_OPTIONS}
    return Options.parse(given.explicit() | kept | {"recipe": None})
