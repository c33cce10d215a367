"""Transformer Lab's entry point. The classic app imports this file and calls `main`; the current app runs it."""

from dllm_runner.plugin.supervisor import main

if __name__ == "__main__":
    raise SystemExit(main())
