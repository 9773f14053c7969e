PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt
NATIVE := $(shell find native -type f)
CPP := $(filter %.cpp %.h,$(NATIVE))
WINDOW_TESTS := tests/gui tests/service tests/serving tests/cli

.PHONY: run test test-window test-engine test-slow test-numa test-install fuzz lint format setup clean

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
	$(BIN)/pytest -m slow

test-numa: setup
	tools/system-packages --required numa
	$(BIN)/pytest -m numa tests/numa $(if $(CASE),-k $(CASE))

test-install: setup
	tools/system-packages --required checks
	$(BIN)/pytest -m 'slow or install' tests/install

fuzz: setup
	FUZZ_MODELS=500 $(BIN)/pytest -m slow tests/native -k fuzzed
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
