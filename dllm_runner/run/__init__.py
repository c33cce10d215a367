"""The verbs: evaluating, scoring again and sweeping, and the run folder that they write."""
