MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BIN := .venv/bin
CXX_FILES := $(wildcard native/*.cpp native/*.h native/*/*.cpp native/*/*.h)
OTHER_CXX_FILES := $(wildcard tests/native/*.cpp tests/native/*/*.h benchmarks/*.cpp)
BUILD_INPUTS := pyproject.toml CMakeLists.txt native/CMakeLists.txt $(CXX_FILES)
TOOLS := build/tools/bin
# Without --verbose, pip hides the compiler's progress.
INSTALL := $(BIN)/pip install --verbose --editable

.PHONY: serve test test-slow wheel check-wheel check-versions check-kernels check-gpu fuzz reliability lint format docs

serve: .venv/installed
	$(BIN)/truestep serve $(MODEL) $(FLAGS)

test: lint
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -n 2 --dist loadfile $(FLAGS)

test-slow: .venv/installed-dev
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -m slow $(FLAGS)

wheel: $(TOOLS)/auditwheel
	rm -rf build/wheel dist/*.whl
	TRUESTEP_BUILD_ISAS=all $(TOOLS)/pip wheel --verbose --no-deps --wheel-dir build/wheel .
	$(TOOLS)/abi3audit --strict build/wheel/*.whl
	PATH="$(TOOLS):$$PATH" auditwheel repair --strip --wheel-dir dist build/wheel/*.whl

check-wheel: wheel
	$(TOOLS)/python tests/install/serve_wheel.py dist/*.whl $(MODEL)

check-versions: wheel
	PATH="$(CURDIR)/$(TOOLS):$$PATH" tests/install/versions.sh dist/*.whl $(FLAGS)

check-kernels:
	tests/native/check.sh

check-gpu: .venv/installed-dev
	$(BIN)/python benchmarks/gpu.py $(FLAGS)

fuzz: .venv/installed-dev
	CUDA_VISIBLE_DEVICES= PYTHON=$(BIN)/python tests/fuzz/sanitized.sh -q tests/fuzz $(FLAGS)

reliability: .venv/installed-dev
	$(BIN)/python -m benchmarks.reliability.overload
	$(BIN)/python -m benchmarks.reliability.connections
	$(BIN)/python -m benchmarks.reliability.scaling
	$(BIN)/python -m benchmarks.reliability.many_models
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

docs: .venv/installed
	$(BIN)/python docs/tables.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(TOOLS)/auditwheel:
	$(PYTHON) -m venv build/tools
	$(TOOLS)/pip install --quiet abi3audit auditwheel patchelf uv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(INSTALL) .
	touch $@

# The tests compare every instruction set. What an earlier install compiled is kept.
.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	TRUESTEP_BUILD_ISAS=all $(INSTALL) '.[dev]'
	touch $@ .venv/installed
