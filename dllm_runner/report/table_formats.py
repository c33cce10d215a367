"""SHIM: forwards old names until their last callers have moved."""

# ruff: noqa
# mypy: ignore-errors
FORMATS = {form: lambda table, form=form: table.render(form) for form in ("markdown", "latex", "csv")}
