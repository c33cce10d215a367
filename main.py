"""Transformer Lab's entry point. 0.30 imports this file and calls `main`, and 0.40 runs it."""

from dllm_runner.plugin.supervisor import main

if __name__ == "__main__":
    raise SystemExit(main())
