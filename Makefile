# Each target builds .venv from the lock first. Needs Python 3.11+, make and a C compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
UV ?= $(BIN)/uv
READY := $(VENV)/.ready
TOOLS := $(abspath $(VENV))/tools
CUDA_FILES := $(shell find packages -name "*.cu" -o -name "*.cuh")
LOCK := $(UV) pip compile pyproject.toml --universal --python-version 3.11 \
	--no-header --no-annotate --quiet

.PHONY: bench test test-all lint format lint-workflows docs lock env

bench: $(READY)
	$(BIN)/rafters bench --quick

# Each worker holds a copy of torch, so their number is capped.
test: $(READY)
	$(BIN)/pytest --numprocesses auto --maxprocesses 16 --dist loadgroup --no-loadscope-reorder $(ARGS)

test-all: export RAFTERS_TEST_ALL := 1
test-all: test

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CUDA_FILES)

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CUDA_FILES)

# actionlint and shellcheck come from PATH, or else from conda-forge.
lint-workflows: export PATH := $(PATH):$(TOOLS)/bin
lint-workflows: $(READY)
	@command -v actionlint >/dev/null && command -v shellcheck >/dev/null || { \
		conda=$$(command -v micromamba || command -v mamba || command -v conda) || { \
			echo "install actionlint and shellcheck, or conda to fetch them" >&2; exit 1; }; \
		"$$conda" create --yes --quiet --prefix "$(TOOLS)" \
			--override-channels --channel conda-forge actionlint=1.7.12 shellcheck; }
	env actionlint
	env shellcheck .ci/run nix/shell-hook.sh
	$(BIN)/zizmor --offline --strict-collection --persona pedantic .github

# The tables and plots of the docs, from docs/results.
docs: $(READY)
	$(BIN)/python -m rafters.bench.publish

lock: $(VENV)/.uv
	$(LOCK) --extra dev --output-file requirements.lock
	$(LOCK) --extra baselines --constraint requirements.lock --output-file baselines.lock

env: $(READY)

$(READY): requirements.lock pyproject.toml $(VENV)/.uv
	$(UV) pip install --python $(BIN)/python --compile-bytecode --requirement requirements.lock
	$(UV) pip install --python $(BIN)/python --no-deps --no-build-isolation --editable .
	touch $@

$(VENV)/.uv:
	$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "rafters needs Python 3.11+: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	command -v $(UV) >/dev/null || $(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	touch $@
