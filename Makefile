# Each target builds .venv from the lock first. Needs Python 3.11+, make and a C compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: bench test lint docs lock env

bench: $(READY)
	$(BIN)/rafters bench --quick

# Each worker holds a copy of torch, so their number is capped.
test: $(READY)
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadgroup $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The tables and plots of the docs, from docs/results.
docs: $(READY)
	$(BIN)/python -m rafters.bench.publish

lock: $(VENV)/.uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock

env: $(READY)

$(READY): requirements.lock pyproject.toml $(VENV)/.uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --requirement requirements.lock
	$(BIN)/uv pip install --python $(BIN)/python --no-deps --no-build-isolation --editable .
	touch $@

$(VENV)/.uv:
	$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "rafters needs Python 3.11+: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	touch $@
