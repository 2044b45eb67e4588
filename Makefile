# Each target sets up what it needs in $(VENV). For another Python:
#   make test PYTHON=python3.13 VENV=.venv-3.13
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs notebooks quick-benchmarks

demo: $(VENV)/.extra-demo
	$(BIN)/python -m mcbn_jax.demo

test: $(VENV)/.extra-test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: $(VENV)/.extra-test $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.extra-docs
	$(BIN)/mkdocs build --strict --config-file .ci/mkdocs.yml

notebooks: $(VENV)/.extra-notebooks
	PATH="$(abspath $(BIN)):$$PATH" python notebooks/run.py $(if $(WRITE),--write)

quick-benchmarks: $(VENV)/.extra-test
	$(BIN)/python -m pytest -q -n 2 tests/benchmarks_quick.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.extra-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
