# Each target sets up the environment that it needs, once. ARGS goes to the command that it runs.

PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml $(wildcard setup.py trainmod/*/*.[ch])
# One thread a worker, or the libraries' idle threads would spin on each other's cores.
WORKERS ?= auto
PYTEST := -m pytest --numprocesses=$(WORKERS)
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
EXPORTER_TESTS := --backend=onnxruntime tests/exporter tests/planner
# The thorough tests that depend most on the runtime's kernels and allocator.
RUNTIME_TESTS := -m "thorough and not slow" \
  -k "test_budget or test_stored_matrices or test_quantize or test_transformers or test_reference"
# An ONNX Runtime release for C, with include/ and lib/. The default is conda-forge's.
ONNXRUNTIME ?= .venv-onnxruntime-c
RECORDINGS ?= .venv-arm/recordings
ARM_TESTS ?= tests/conformance
ARM_PYTEST = -m pytest -q --backend=onnxruntime --recordings=$(RECORDINGS) $(ARM_TESTS) $(ARGS)
TORCHES ?= 2.14.1 2.15.0 2.16.0

install = $(@D)/bin/python -m pip install --quiet
create = test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)

.PHONY: test example browser bench lint test-thorough test-examples test-clients test-arm test-slow test-stock test-torches
.SECONDARY:

test: .venv/.dev
	$(ONE_THREAD) $(BIN)/python $(PYTEST) $(ARGS)

example: .venv/.runtimes
	$(BIN)/python examples/digits.py $(ARGS)

browser: .venv/.runtimes examples/browser/node_modules
	$(BIN)/python examples/browser.py build/browser $(ARGS)

bench: .venv/.dev .venv-stock/.ready .venv-executorch/.ready .venv-chromium/chromium \
  benchmarks/web/node_modules
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-thorough: .venv/.dev
	$(ONE_THREAD) $(BIN)/python $(PYTEST) -m "thorough and not slow" $(ARGS)

test-examples: .venv/.dev .venv-stock/.ready
	$(BIN)/python -m pytest -m "examples and not slow" $(ARGS)

test-clients: .venv/.dev .venv-executorch/.ready examples/node/node_modules $(ONNXRUNTIME)/include \
  .venv-chromium/chromium examples/browser/node_modules
	ONNXRUNTIME=$(abspath $(ONNXRUNTIME)) $(BIN)/python -m pytest -m "clients and not arm" $(ARGS)

# The same tests run here first, to record the artifacts and PyTorch's answers.
test-arm: .venv-arm/.ready
	test $(RECORDINGS) != .venv-arm/recordings || { rm -rf $(RECORDINGS) && $(BIN)/python $(ARM_PYTEST); }
	.venv-arm/python $(ARM_PYTEST)
	$(BIN)/python -m pytest -m arm

test-slow: .venv/.dev
	$(BIN)/python -m pytest -m slow $(ARGS)

test-stock: test-torch-2.13.0

# Not in CI: PyPI has these only as CUDA builds, of several gigabytes each.
test-torches: $(TORCHES:%=test-torch-%)

test-torch-%: .venv-torch-%/.ready
	$(ONE_THREAD) $(<D)/bin/python $(PYTEST) $(EXPORTER_TESTS) $(ARGS)
	$(ONE_THREAD) $(<D)/bin/python $(PYTEST) $(EXPORTER_TESTS) $(RUNTIME_TESTS) $(ARGS)

# torch goes in first and alone: a dependency's open range would pull in a newer CUDA build.
.venv/.torch:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 13))' || { \
	  echo "onnxruntime-training needs Python 3.11 or 3.12: try make PYTHON=python3.11"; exit 1; }
	$(create)
	$(install) torch==2.13.0
	touch $@

.venv/.runtimes: $(SOURCES) | .venv/.torch
	$(install) --editable ".[executorch,onnxruntime-training,export]" executorch==1.4.1 scikit-learn
	touch $@

.venv/.dev: $(SOURCES) | .venv/.torch
	$(install) --editable ".[dev]"
	touch $@ .venv/.runtimes

# Stock onnxruntime cannot share an environment with the training build.
.venv-stock/.ready: $(SOURCES)
	$(create)
	$(install) --editable ".[chat]"
	touch $@

# This ExecuTorch runs without torch, though its wheel asks for one. It does link CUDA's runtime.
.venv-executorch/.ready: $(SOURCES)
	$(create)
	$(install) --no-deps --no-compile executorch==1.6.0
	$(install) --no-warn-conflicts --editable . pytest "nvidia-cuda-runtime>=13,<14"
	touch $@

.venv-onnxruntime-c/include:
	@command -v micromamba >/dev/null || { \
	  echo "Install micromamba, or unpack an ONNX Runtime release and pass ONNXRUNTIME=FOLDER"; exit 1; }
	micromamba create --quiet --yes --channel conda-forge --prefix $(abspath $(@D)) \
	  "onnxruntime-cpp=1.24.2=*cpu"

.venv-chromium/chromium:
	bash .ci/chromium $(@D)

.venv-arm/.ready: .ci/arm $(SOURCES) examples/native/train.c | .venv/.dev $(ONNXRUNTIME)/include
	bash .ci/arm $(@D) $(ONNXRUNTIME)
	touch $@

%/node_modules: %/package.json
	cd $(@D) && npm install --silent
	touch $@

.venv-torch-%/.ready: $(SOURCES)
	$(create)
	$(install) torch==$*
	$(install) --editable ".[onnxruntime,test]"
	touch $@
