PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: setup demo test lint notebook notebooks-full

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml requirements-dev.txt constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --requirement requirements-dev.txt
	$(PIP) --no-deps fastai
	touch $@

demo: setup
	$(BIN)/featurestore demo

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebook: setup
	$(BIN)/jupyter lab notebooks

notebooks-full: setup
	$(BIN)/python notebooks/run.py
