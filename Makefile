# Each target makes the virtual environment that it needs. TORCH=2.16.0 or PYTHON=python3.13 picks another.
PYTHON ?= python3
SUFFIX := $(if $(filter-out python3,$(PYTHON)),-$(notdir $(PYTHON)))
VENV := .venv$(if $(TORCH),-torch$(TORCH))$(SUFFIX)
BIN := $(VENV)/bin
# constraints.txt names a release that may be a build for the CPU. The CUDA targets need a build for CUDA 13.
CUDA_TORCH := $(or $(TORCH),2.14.1)
CUDA_VENV := .venv-torch$(CUDA_TORCH)$(SUFFIX)
DOUBLE := tests/cuda/double/run $(CUDA_VENV)/bin/python
CARRIED := PYTHONPATH=$(CURDIR)/build/carried $(PYTHON)
# Processes of pytest-xdist; 0 runs a suite in one process.
WORKERS ?= 2
PYTEST := $(BIN)/python -m pytest -n $(WORKERS) --dist loadfile
QUICK := -m "not slow and not long and not zoo and not distributed and not trainers and not gpu and not vllm"
# The oldest and the newest release of torch that magicache supports. The newest runs on a Python with `sys.monitoring`.
OLDEST := TORCH=2.11.0
NEWEST := TORCH=2.16.0 PYTHON=$(firstword $(wildcard $(CURDIR)/.servers/python/bin/python3.13) python3.13)
# The store and the command line import no torch, but `magicache run` hooks into its import.
TESTS_WITH_TORCH := $(filter-out tests/store/ tests/cli/,$(wildcard tests/*/)) tests/cli/test_run.py

.PHONY: test test-slow test-zoo test-timm test-distributed test-modes test-trainers test-cuda test-gpu lint fuzz soak demo
.PHONY: test-with-torch test-releases test-oldest test-newest test-long test-samples test-hugging-face test-vllm release-envs
.PHONY: bench bench-edit bench-job bench-all bench-trainers bench-cuda bench-gpu wheels env cuda-env clean

test: $(VENV)/.ready
	$(PYTEST) $(QUICK)

test-with-torch: $(VENV)/.ready
	$(PYTEST) $(QUICK) $(TESTS_WITH_TORCH)

test-releases: test-oldest test-newest

test-oldest:
	$(MAKE) test-with-torch $(OLDEST)

test-newest:
	$(MAKE) test-with-torch $(NEWEST) TESTS_WITH_TORCH="$(TESTS_WITH_TORCH) $(ALSO_ON_NEWEST)"

test-samples: $(VENV)/.ready
	$(BIN)/python -m tests.replay.samples

test-slow: $(VENV)/.ready
	$(PYTEST) -m slow

test-long: $(VENV)/.ready
	$(PYTEST) -m long

test-zoo: $(VENV)/.models
	$(BIN)/python -m pytest -n $(WORKERS) -m zoo -k "not timm"

# timm needs torchvision, which PyPI has only for the CUDA builds of torch.
test-timm: cuda-env
	$(CUDA_VENV)/bin/python -m pip install --quiet torch==$(CUDA_TORCH) timm
	$(CUDA_VENV)/bin/python -m pytest tests/replay/test_zoo.py -k timm

test-distributed: $(VENV)/.ready
	$(BIN)/python -m pytest tests/distributed -m "not modes"

test-modes: $(VENV)/.ready
	$(BIN)/python -m pytest tests/distributed -m modes

test-hugging-face: $(VENV)/.models
	$(BIN)/python -m pytest tests/trainers -k "hugging_faces_trainer and plain"

# torchtitan holds other packages to older releases, so it has an environment of its own.
test-trainers: .venv-trainers/.ready
	.venv-trainers/bin/python -m pytest tests/trainers

bench-trainers: .venv-trainers/.ready
	.venv-trainers/bin/python -m benchmarks titan

.venv-trainers/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-trainers
	.venv-trainers/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[dev,trainers]"
	touch $@

test-cuda: cuda-env
	$(DOUBLE) -m pytest tests/cuda

# vLLM brings its own release of torch, so it has an environment of its own. Not in CI, for its size and its time.
test-vllm: .venv-vllm/.ready
	CUDA_DOUBLE_FOR_VLLM=1 tests/cuda/double/run .venv-vllm/bin/python -m pytest tests/vllm

.venv-vllm/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/python -m pip install --quiet vllm==0.36.0 --editable ".[dev]"
	touch $@

bench-cuda:
	$(MAKE) $(CUDA_VENV)/.models TORCH=$(CUDA_TORCH)
	$(DOUBLE) -m benchmarks cuda

# These two use the Python that is there, with its torch and Triton, and need no network.
test-gpu: build/carried
	$(CARRIED) -c "import torch; torch.cuda.init()"
	$(CARRIED) -m pytest tests/cuda

# With Inductor's pool of workers, a process of torch 2.11 can hang for five minutes at its exit.
bench-gpu: build/carried
	TORCHINDUCTOR_COMPILE_THREADS=1 $(CARRIED) -m benchmarks --gpu cuda stability

# What those two need besides, for a machine with this release of Python. Run it where there is a network.
WHEELS_FOR ?= 3.12
wheels:
	rm -rf wheels
	$(PYTHON) -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
	    | grep -v '^torch' | $(PYTHON) -m pip download --quiet --dest wheels --only-binary :all: \
	    --python-version $(WHEELS_FOR) --requirement /dev/stdin pytest

build/carried: $(wildcard wheels/*.whl)
	rm -rf $@ && mkdir -p $@
	for wheel in $^; do $(PYTHON) -m zipfile --extract $$wheel $@ || exit; done

lint: $(VENV)/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tests/torch_compat/private_names.py

fuzz: $(VENV)/.ready
	$(BIN)/python -m tests.store.fuzz
	$(BIN)/python -m tests.capture.fuzz
	$(BIN)/python -m tests.runtime.fuzz
	$(BIN)/python -m tests.capture.stamp_fuzz
	$(BIN)/python -m tests.distributed.fuzz
	STRIDE=1 $(BIN)/python -m pytest tests/runtime/test_faults.py tests/api/test_install.py -m "slow or long"

soak: $(VENV)/.ready
	$(BIN)/python -m tests.soak $(MINUTES)

demo: $(VENV)/.models
	$(BIN)/python examples/demo.py

bench: $(VENV)/.models
	$(BIN)/python -m benchmarks $(SUITES)

bench-edit: $(VENV)/.models
	$(BIN)/python -m benchmarks edit blocks overhead

bench-job: $(VENV)/.models
	$(BIN)/python -m benchmarks job

bench-all: $(VENV)/.models
	$(BIN)/python -m benchmarks --all $(SUITES)

env: $(VENV)/.ready

release-envs:
	$(MAKE) env $(OLDEST)
	$(MAKE) env $(NEWEST)

cuda-env:
	$(MAKE) env TORCH=$(CUDA_TORCH)

clean:
	rm -rf .venv .venv-* .servers build wheels benchmarks/results

$(VENV)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(if $(TORCH),torch==$(TORCH),--constraint constraints.txt) --editable ".[dev]"
	touch $@

$(VENV)/.models: $(VENV)/.ready
	$(BIN)/python -m pip install --quiet --editable ".[dev,models]"
	touch $@
