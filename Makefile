PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
INSTALLED := .venv/.installed

VENV_IS_CURRENT = $(findstring Python $(PYTHON_VERSION).,$(shell $(BIN)/python -V 2>/dev/null))
MISSING_PYTHON = $(PYTHON) was not found. Install Python $(PYTHON_VERSION), or pass PYTHON=/path/to/python
REQUIRE_PYTHON = $(if $(shell $(PYTHON) -V 2>/dev/null),,$(error $(MISSING_PYTHON)))

.PHONY: demo test test-integration test-slow test-all lint bench

demo: $(INSTALLED)
	$(BIN)/ray-persona score examples/posts.csv -o demo-out --overwrite \
		--keep text --group-by community --period month --embeddings
	$(BIN)/ray-persona report demo-out
	$(BIN)/python examples/show_profiles.py demo-out

test: $(INSTALLED)
	$(BIN)/pytest -q -m "not slow and not integration"

test-integration: $(INSTALLED)
	$(BIN)/pytest -q -m "integration and not slow"

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -m slow

test-all: $(INSTALLED)
	$(BIN)/pytest -q

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/pip install -q -c constraints.txt -e ".[bench]"
	$(BIN)/python -m benchmarks

$(INSTALLED): pyproject.toml constraints.txt .python-version
	$(if $(VENV_IS_CURRENT),,$(REQUIRE_PYTHON)$(PYTHON) -m venv --clear .venv)
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
