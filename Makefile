# Each target sets up what it needs in .venv, once. ARGS goes to the command that it runs.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet
SOURCES := pyproject.toml $(wildcard setup.py trainmod/*/*.[ch])

.PHONY: test example bench lint test-examples test-slow

test: .venv/.dev
	$(BIN)/python -m pytest $(ARGS)

example: .venv/.runtimes
	$(BIN)/python examples/digits.py $(ARGS)

bench: .venv/.dev .venv-stock/.ready
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-examples: .venv/.dev
	$(BIN)/python -m pytest -m "examples and not slow" $(ARGS)

test-slow: .venv/.dev
	$(BIN)/python -m pytest -m slow $(ARGS)

# torch goes in first and alone: a dependency's open range would pull in a newer CUDA build.
.venv/.torch:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 13))' || { \
	  echo "onnxruntime-training needs Python 3.11 or 3.12: try make PYTHON=python3.11"; exit 1; }
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	touch $@

.venv/.runtimes: $(SOURCES) | .venv/.torch
	$(INSTALL) --editable ".[executorch,onnxruntime-training,export]" scikit-learn
	touch $@

.venv/.dev: $(SOURCES) | .venv/.torch
	$(INSTALL) --editable ".[dev]"
	touch $@ .venv/.runtimes

# Stock onnxruntime cannot share an environment with the training build.
.venv-stock/.ready: $(SOURCES)
	test -x .venv-stock/bin/python || $(PYTHON) -m venv .venv-stock
	.venv-stock/bin/python -m pip install --quiet --editable ".[onnxruntime]"
	touch $@
