"""Recipes and suites: named sets of options, tasks and published scores."""
