"""The scoring that we add to a task: programs, tolerant maths and a judge."""
