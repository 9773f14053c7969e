PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt
NATIVE := $(shell find native -type f)
CPP := $(filter %.cpp %.h,$(NATIVE))
WINDOW_TESTS := tests/gui tests/service tests/serving tests/cli tests/devices
# These wait for compilers, emulators and interpreters, and need little memory.
TOOL_TESTS := tests/devices tests/native/test_builds.py

.PHONY: run test test-window test-engine test-slow test-tools test-models test-gpu test-numa test-install fuzz lint format setup clean

run: setup
	$(BIN)/numadeck gui

# Tests of the window mostly wait for its engine, so the others run beside them.
test: setup
	$(MAKE) --jobs 2 --output-sync --keep-going test-window test-engine

test-window:
	$(BIN)/pytest $(WINDOW_TESTS)

test-engine:
	$(BIN)/pytest $(addprefix --ignore ,$(WINDOW_TESTS))

test-slow: setup
	tools/system-packages --required checks
	$(MAKE) --jobs 2 --output-sync --keep-going test-tools test-models

test-tools:
	$(BIN)/pytest -m slow $(TOOL_TESTS)

test-models:
	$(BIN)/pytest -m slow $(addprefix --ignore ,$(TOOL_TESTS))

# For a machine with an NVIDIA GPU. FILES are GGUF files, and LLAMA_BENCH is a CUDA build's.
test-gpu: setup
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/pytest -m 'not numa and not install' tests/devices
	$(if $(FILES),$(BIN)/python -m benchmarks.gpu --llama-bench $(LLAMA_BENCH) $(FILES))

test-numa: setup
	tools/system-packages --required numa
	$(BIN)/pytest -m numa tests/numa $(if $(CASE),-k $(CASE))

test-install: setup
	tools/system-packages --required checks
	$(BIN)/pytest -m 'slow or install' tests/install

fuzz: setup
	FUZZ_MODELS=500 $(BIN)/pytest -o faulthandler_timeout=0 -m slow tests/native -k fuzzed
	FUZZ_ROUNDS=2000 $(BIN)/pytest tests/checkpoints/test_hostile_files.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(CPP)

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP)

setup: $(VENV)/installed
	@tools/system-packages window

$(VENV)/build-tools: constraints.txt
	tools/system-packages build
	$(PYTHON) -m venv $(VENV)
	$(PIP) scikit-build-core nanobind cmake ninja
	touch $@

$(VENV)/installed: $(VENV)/build-tools pyproject.toml $(NATIVE)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --editable '.[dev]'
	$(BIN)/python -m compileall -q engine gui
	touch $@

clean:
	rm -rf $(VENV) build dist
