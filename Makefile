PYTHON ?= python3
TORCH := $(shell grep '^torch==' constraints.txt)
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist worksteal
SDKS := 0.0.83 0.1.46

.PHONY: demo test test-slow test-hosts test-wheel test-integrations test-app-0.30 test-app-0.40 lint generated

demo: .venv/ready
	.venv/bin/dllm-eval demo

test: .venv/ready
	.venv/bin/python $(PYTEST) -m 'not slow'

test-slow: .venv/ready
	.venv/bin/python $(PYTEST) -m slow

# The models and the plugin again, on the libraries that Transformer Lab installs.
test-hosts: .venv-hosts/ready
	.venv-hosts/bin/python $(PYTEST) tests/models tests/plugin tests/engine/test_published_outputs.py \
		tests/tasks/prompts/test_against_lm_eval.py tests/run/test_live.py -k 'not (test_published_outputs and slow)'

test-wheel: .venv/ready
	PYTHON=$(PYTHON) tests/check-install.sh wheel

test-integrations: .venv/ready
	tests/integrations/run-external.sh

# In a running Transformer Lab, so not in CI. docs/transformer-lab.md says how.
test-app-0.30 test-app-0.40: test-app-%: .venv/ready
	.venv/bin/python -m tests.plugin.browser $* $(APP_HOME) $(APP_SOURCE)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# Files made from the options' declarations. A test fails when they drift.
generated: .venv/ready
	.venv/bin/python -m dllm_runner.plugin.forms
	.venv/bin/python -m dllm_runner.cli.options_page > docs/options.md

# Triton comes with a CUDA build of torch. Beside a CPU build it still compiles our kernels, and interprets them.
.venv/ready: EXTRAS := 'triton; sys_platform == "linux"'
.venv/ready: CONSTRAINTS := constraints.txt
.venv-hosts/ready: CONSTRAINTS := constraints-hosts.txt

# Transformer Lab's two SDKs share a package name, so each gets a folder of its own, which the tests put on the path.
.venv/ready .venv-hosts/ready: pyproject.toml constraints.txt constraints-hosts.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(TORCH)
	$(@D)/bin/pip install -q -c $(CONSTRAINTS) -e '.[dev]' $(EXTRAS)
	for sdk in $(SDKS); do \
		$(@D)/bin/pip install -q --no-deps --upgrade --target $(@D)/transformerlab/$$sdk transformerlab==$$sdk || exit; \
	done
	touch $@
