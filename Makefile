# Each target sets up what it needs in $(VENV). For another Python:
#   make test PYTHON=python3.13 VENV=.venv-3.13
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install --quiet
WORKERS ?= 2
# The tests of one file share shapes, so a worker that takes the whole file compiles them once.
PYTEST = $(BIN)/python -m pytest -q -n $(WORKERS) --dist loadfile

.PHONY: demo test test-core test-torch lint docs notebooks quick-benchmarks accelerator

demo: $(VENV)/.extra-demo
	$(BIN)/python -m mcbn_jax.demo

# An empty XLA_FLAGS gives XLA's usual code, in place of the quick code of tests/conftest.py.
# To run every test on it: XLA_FLAGS= make test
test: $(VENV)/.extra-test
	$(PYTEST) -m "not optimized"
	XLA_FLAGS= $(PYTEST) -m optimized $$(grep -rl --include='*.py' mark.optimized tests)

# What a new release of JAX or of a framework can break, and the quick check while you work.
CORE := base engine kernel sampling test_release.py adapters/test_contract.py
test-core: $(VENV)/.extra-test
	$(PYTEST) -m "not subprocess" $(addprefix tests/,$(CORE))

# PyTorch and jax2onnx are large, so their tests have an environment of their own.
TORCH_VENV ?= .venv-torch
WITH_TORCH := adapters/pytorch adapters/test_contract.py benchmarks/test_classifiers.py benchmarks/test_downloaded.py \
	benchmarks/test_shift.py kernel/test_export.py predictor/test_onnx.py test_docs.py
test-torch:
	$(MAKE) VENV=$(TORCH_VENV) $(TORCH_VENV)/.extra-test-torch
	$(TORCH_VENV)/bin/python -m pytest -q -n $(WORKERS) --dist loadfile --torch \
		$(addprefix tests/,$(WITH_TORCH))

# mypy follows imports, so it needs the packages that the source and the manual's hook import.
lint: $(VENV)/.extra-test $(VENV)/.extra-docs $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.extra-docs
	$(BIN)/mkdocs build --strict --config-file .ci/mkdocs.yml

notebooks: $(VENV)/.extra-notebooks
	PATH="$(abspath $(BIN)):$$PATH" python notebooks/run.py $(if $(WRITE),--write)

quick-benchmarks: $(VENV)/.extra-test
	$(PYTEST) --dist worksteal tests/benchmarks_quick.py

# A short benchmark and the tests that run models, on a GPU or TPU if there is one. It installs
# JAX's plugin for an NVIDIA GPU by itself. For another device, or an environment that is ready:
#   make accelerator JAX_EXTRA=tpu
#   make accelerator ACCELERATOR_PYTHON=path/to/python
ACCELERATOR_VENV ?= .venv-accelerator
JAX_EXTRA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda12)
ON_DEVICE := engine kernel sampling test_thinning.py adapters/test_check.py adapters/test_precision.py
DEVICE_PYTHON := $(or $(ACCELERATOR_PYTHON),$(ACCELERATOR_VENV)/bin/python)
accelerator:
ifndef ACCELERATOR_PYTHON
	$(MAKE) VENV=$(ACCELERATOR_VENV) $(ACCELERATOR_VENV)/.extra-test
	$(if $(JAX_EXTRA),$(DEVICE_PYTHON) -m pip install --quiet 'jax[$(JAX_EXTRA)]')
endif
	$(DEVICE_PYTHON) -m benchmarks.speed.accelerator
	XLA_FLAGS= $(DEVICE_PYTHON) -m pytest -q -m "not subprocess" $(addprefix tests/,$(ON_DEVICE))

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.extra-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[$*]'
	touch $@
