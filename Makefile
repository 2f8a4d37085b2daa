PYTHON ?= python3
VENV ?= .venv
MARKERS ?= slow
BIN := $(VENV)/bin

.PHONY: run test test-slow test-sanitized lint docs benchmark gpu-check

run: $(VENV)/installed
	$(BIN)/burnjax train configs/digits.toml

test: $(VENV)/installed-test
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(VENV)/installed-test
	$(BIN)/pytest -n 2 --dist worksteal -m "$(MARKERS)" $(ARGS)

# The kernels are built first, since the tests would only skip if that failed. -Og must follow the
# build's own -O3, with which this takes many minutes. Python is not built with the sanitizers, so
# their runtime has to be preloaded.
test-sanitized: export CXX = sh -c 'g++ "$$@" -Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all' g++
test-sanitized: $(VENV)/installed-test
	$(BIN)/python -c "from burnjax.ops.backends.xla.native import build; cxx = build.find_compiler(); \
		build.cached_library(cxx, build.host_instruction_sets(cxx)[0])"
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -n 2 --dist worksteal --capture=sys \
		tests/ops/native/test_kernels.py tests/ops/native/test_boundary.py $(ARGS)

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

# In a virtual environment with a CUDA extra. The peers that are installed are timed too.
gpu-check: $(VENV)/installed-test
	JAX_PLATFORMS=cuda,cpu XLA_FLAGS= $(BIN)/pytest -n auto --maxprocesses 8 tests/accelerators \
		--ignore tests/accelerators/test_lowering.py \
		--ignore tests/accelerators/triton/test_compilation.py \
		tests/nn/test_every_layer.py tests/ops/test_rules.py::TestXla::test_matches_the_reference
	JAX_PLATFORMS=cuda,cpu $(BIN)/python -m benchmarks.gpu --json gpu-check.json $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@ $(VENV)/installed
