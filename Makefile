# Each target sets up what it needs in .venv. Only Python 3.11 or newer and make are assumed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := "$(BIN)/python" -m pip install --quiet --disable-pip-version-check
# Two workers with one thread each: the tests start many small processes, and spinning threads would starve them.
PYTEST := PATH="$(BIN):$$PATH" OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest -n 2 --dist loadfile

.PHONY: demo install test test-all lint gpu-check

demo: $(VENV)/.train  ## Train, capture, diagnose, fix, and open the dashboard.
	"$(BIN)/moescope" demo $(ARGS)

install: $(VENV)/.dev

test: $(VENV)/.dev
	$(PYTEST) $(ARGS)

test-all: $(VENV)/.dev  ## Also every pair of parallel axes, 50 kills and the long fuzzing.
	$(PYTEST) -m "" $(ARGS)

lint: $(VENV)/.dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/python" -m pytest -q tests/test_packages.py

gpu-check:  ## Uses this machine's own Python and torch, and installs nothing.
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

$(VENV)/.train: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "moescope needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv "$(VENV)"
	@echo "Installing into $(VENV). The first time, this takes a few minutes."
	$(PIP) torch==2.13.0
	$(PIP) -e ".[train]"
	@touch $@

$(VENV)/.dev: $(VENV)/.train tests/frameworks.txt
	$(PIP) -e ".[train,dev]"
	$(PIP) --no-deps -r tests/frameworks.txt
	@touch $@
