PYTHON ?= python3
VENV ?= .venv
# The release that the docs' figures come from. Add pip options here to choose a build.
TORCH ?= torch==2.13.0
BIN = $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/core.stamp
	$(BIN)/normprobe reproduce

test: $(VENV)/dev.stamp
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/core.stamp: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/dev.stamp: $(VENV)/core.stamp
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
