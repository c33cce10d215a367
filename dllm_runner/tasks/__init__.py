"""Names and files to loaded tasks, and the tasks that we ship."""
