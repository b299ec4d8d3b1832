PYTHON ?= python3
VENV ?= .venv
# Installed only where the environment has no torch. For ROCm, install its build into VENV first.
TORCH ?= torch==2.13.0
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := $(VENV)/bin
# The ROCm image's torch brings this Triton. AMD's assembly is tested and counted under it.
ROCM_TRITON := triton==3.6.0

.PHONY: run test lint amd-kernels

run: $(VENV)/.has-kvferry
	$(BIN)/kvferry serve $(MODEL) $(ARGS)

# The tests start hundreds of processes, and under PYTHONDONTWRITEBYTECODE each would compile anew.
test: $(VENV)/.has-dev-tools $(VENV)/rocm-triton
	$(BIN)/python -m compileall -q */
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.has-dev-tools
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

amd-kernels: $(VENV)/.has-dev-tools $(VENV)/rocm-triton
	PYTHONPATH=$(VENV)/rocm-triton $(BIN)/python -m benchmarks.amd_kernels $(ARGS)

$(VENV)/rocm-triton: | $(BIN)/pip
	[ "$$(uname)" != Linux ] || $(BIN)/pip install --no-deps --target $@ '$(ROCM_TRITON)'

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-kvferry: pyproject.toml | $(BIN)/pip
	$(BIN)/pip show --quiet torch 2>/dev/null || $(BIN)/pip install '$(TORCH)'
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.has-dev-tools: $(VENV)/.has-kvferry
	$(BIN)/pip install --editable '.[dev]'
	touch $@
