"""Recipes and suites: read, apply, write, and hold against the paper."""
