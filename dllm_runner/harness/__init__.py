"""Tasks, prompts and metrics, through the unmodified lm-eval."""
