"""Finds and loads tasks from names and files, and holds the tasks that we ship."""
