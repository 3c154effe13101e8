PYTHON ?= python3
VENV ?= .venv
# annbatch, one of the peers in the benchmark, needs Python 3.12.
BENCH_PYTHON ?= python3.12
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: setup demo test lint notebook notebooks-full bench

# Installing builds the C kernel in place, so a change to these files installs again.
PACKAGE := pyproject.toml setup.py $(wildcard featurestore/_format/c/*)

setup: $(VENV)/.ready

$(VENV)/.ready: $(PACKAGE) requirements-dev.txt constraints.txt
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

.venv-bench/.ready: $(PACKAGE) benchmarks/requirements.txt
	$(BENCH_PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --editable . --requirement benchmarks/requirements.txt
	touch $@

benchmarks/data/dense.npz: | setup
	$(BIN)/python benchmarks/features.py

bench: .venv-bench/.ready benchmarks/data/dense.npz
	.venv-bench/bin/python benchmarks/speed.py --chart docs/images/speed.png
