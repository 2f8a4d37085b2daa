PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-slow lint docs benchmark

run: $(VENV)/installed
	$(BIN)/burnjax train configs/digits.toml

test: $(VENV)/installed-test
	$(BIN)/pytest -n 2 -m "not slow" $(ARGS)

test-slow: $(VENV)/installed-test
	$(BIN)/pytest -n 2 -m slow $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed
	$(BIN)/python -m docs.tools.config_reference > docs/config.md
	$(BIN)/python -m docs.tools.api_reference

benchmark: $(VENV)/installed-benchmark
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@ $(VENV)/installed
