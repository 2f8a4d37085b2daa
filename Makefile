PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-slow test-sanitized lint docs benchmark

run: $(VENV)/installed
	$(BIN)/burnjax train configs/digits.toml

test: $(VENV)/installed-test
	$(BIN)/pytest -n 2 -m "not slow" $(ARGS)

test-slow: $(VENV)/installed-test
	$(BIN)/pytest -n 2 -m slow $(ARGS)

# Python is not built with the sanitizers, so their runtime has to come first.
test-sanitized: $(VENV)/installed-test
	CXX="g++ -g -fsanitize=address,undefined -fno-sanitize-recover=all" ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	$(BIN)/pytest -n 2 tests/ops/native/test_kernels.py $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror burnjax/ops/backends/xla/native/csrc/*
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
