PYTHON ?= python3
VENV ?= .venv
# annbatch, one of the peers in the benchmark, needs Python 3.12.
BENCH_PYTHON ?= python3.12
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Idle threads of BLAS and OpenMP spin, which slows two test processes on two cores several times.
# Many tests start a Python, which should not compile the package again.
pytest = OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= \
	$(1)/bin/pytest -n 2 --dist worksteal

.PHONY: setup demo test test-arm test-gpu test-oldest test-newest lint docs notebook notebooks-full bench

# Installing builds the C kernel in place, so a change to these files installs again.
PACKAGE := pyproject.toml setup.py $(wildcard featurestore/_format/c/*)

setup: $(VENV)/.ready

$(VENV)/.ready: $(PACKAGE) requirements-demo.txt requirements-dev.txt constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --requirement requirements-dev.txt
	$(PIP) --no-deps fastai
	touch $@

# Python compiles the few modules that the demo imports, and not all that are installed.
$(VENV)/.demo-ready: $(PACKAGE) requirements-demo.txt constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --no-compile --requirement requirements-demo.txt
	touch $@

demo: $(VENV)/.demo-ready
	$(BIN)/featurestore demo

test: setup
	$(call pytest,$(VENV))

test-arm: setup
	tests/arm.sh $(BIN)/python

# `setup` installs a torch for the CPU on some machines, so this runs in the active environment.
test-gpu:
	TEST_DEVICE=cuda $(PYTHON) -m pytest tests/pytorch/test_devices.py

# Every lower bound in pyproject.toml, as a pin. Packages that it does not name are the newest to fit.
test-oldest: PINS = grep -oE '[a-z0-9-]+(\[[a-z]+\])?>=[0-9.]+' pyproject.toml | grep -v setuptools \
	| sed -E 's/\[.*\]//; s/>=/==/; s/^xgboost=/xgboost-cpu=/'; echo 'fastcore<1.9'
test-newest: PINS = true

# With uv, as pip takes many minutes to find tools that fit old pins. The fastai extra does not allow
# the newest torch. xgboost-cpu can be a release behind xgboost, which is what users get.
test-oldest test-newest: test-%:
	$(PYTHON) -m venv --clear .venv-$*
	($(PINS)) > .venv-$*/pins.txt
	.venv-$*/bin/python -m pip install --quiet uv
	.venv-$*/bin/uv pip install --quiet -p .venv-$* -c .venv-$*/pins.txt -r requirements-dev.txt
	[ $* = oldest ] || .venv-$*/bin/uv pip uninstall --quiet -p .venv-$* xgboost-cpu
	[ $* = oldest ] || .venv-$*/bin/uv pip install --quiet -p .venv-$* xgboost
	[ $* = newest ] || .venv-$*/bin/uv pip install --quiet -p .venv-$* -c .venv-$*/pins.txt --no-deps fastai
	$(call pytest,.venv-$*)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	rm -rf build/pages && mkdir -p build/pages
	tar -c README.md CHANGELOG.md docs examples/*.py notebooks/*.ipynb | tar -x -C build/pages
	PATH="$(abspath $(BIN)):$$PATH" zensical build --clean --strict

notebook: setup
	$(BIN)/jupyter lab --ServerApp.root_dir=. notebooks/1-quick-tour.ipynb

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
	.venv-bench/bin/python benchmarks/sparse_sgd.py
