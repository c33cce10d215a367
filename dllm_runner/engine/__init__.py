"""The loop that takes requests, batches their forward passes, and returns each answer as it finishes."""
