# Each target makes the virtual environment that it needs. TORCH=2.16.0 or PYTHON=python3.13 picks another.
PYTHON ?= python3
VENV := .venv$(if $(TORCH),-torch$(TORCH))$(if $(filter-out python3,$(PYTHON)),-$(notdir $(PYTHON)))
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: test test-slow test-zoo test-distributed test-gpu lint fuzz demo bench bench-all bench-gpu clean

test: $(VENV)/.ready
	$(PYTEST) -m "not slow and not zoo and not distributed and not gpu"

test-slow: $(VENV)/.ready
	$(PYTEST) -m slow

test-zoo: $(VENV)/.models
	$(BIN)/python -m pytest -n 2 -m zoo

test-distributed: $(VENV)/.ready
	$(BIN)/python -m pytest tests/distributed

# These two use the Python that is there, with its torch, and install nothing.
test-gpu:
	$(PYTHON) -m pytest tests/test_gpu.py

bench-gpu:
	$(PYTHON) -m benchmarks --all --gpu

lint: $(VENV)/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

fuzz: $(VENV)/.ready
	$(BIN)/python -m tests.store.fuzz

demo: $(VENV)/.models
	$(BIN)/python examples/demo.py

bench: $(VENV)/.models
	$(BIN)/python -m benchmarks $(SUITES)

bench-all: $(VENV)/.models
	$(BIN)/python -m benchmarks --all

clean:
	rm -rf .venv .venv-* .servers build benchmarks/results

$(VENV)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(if $(TORCH),torch==$(TORCH),--constraint constraints.txt) --editable ".[dev]"
	touch $@

$(VENV)/.models: $(VENV)/.ready
	$(BIN)/python -m pip install --quiet --editable ".[dev,models]"
	touch $@
