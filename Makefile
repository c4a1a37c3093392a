MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BIN := .venv/bin
CXX_FILES := $(wildcard native/*.cpp native/*.h native/*/*.cpp native/*/*.h)
OTHER_CXX_FILES := $(wildcard tests/native/*.cpp tests/native/*/*.h benchmarks/*.cpp)
BUILD_INPUTS := pyproject.toml native/CMakeLists.txt $(CXX_FILES)

.PHONY: serve test test-slow check-kernels check-gpu reliability lint format

serve: .venv/installed
	$(BIN)/truestep serve $(MODEL) $(FLAGS)

test: lint
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -n 2 --dist loadfile $(FLAGS)

test-slow: .venv/installed-dev
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -m slow $(FLAGS)

check-kernels:
	tests/native/check.sh

check-gpu: .venv/installed-dev
	$(BIN)/python benchmarks/gpu.py $(FLAGS)

reliability: .venv/installed-dev
	$(BIN)/python -m benchmarks.reliability.overload
	$(BIN)/python -m benchmarks.reliability.scaling
	$(BIN)/python -m benchmarks.reliability.soak $(FLAGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES) $(OTHER_CXX_FILES)

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES) $(OTHER_CXX_FILES)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
