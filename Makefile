PYTHON ?= python3
VENV ?= .venv
# Installed only where the environment has no torch. For ROCm, install its build into VENV first.
TORCH ?= torch==2.13.0
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := $(VENV)/bin

.PHONY: run test lint

run: $(VENV)/.has-kvferry
	$(BIN)/kvferry serve $(MODEL) $(ARGS)

# The tests start hundreds of processes, and under PYTHONDONTWRITEBYTECODE each would compile anew.
test: $(VENV)/.has-dev-tools
	$(BIN)/python -m compileall -q */
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.has-dev-tools
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-kvferry: pyproject.toml | $(BIN)/pip
	$(BIN)/pip show --quiet torch 2>/dev/null || $(BIN)/pip install '$(TORCH)'
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.has-dev-tools: $(VENV)/.has-kvferry
	$(BIN)/pip install --editable '.[dev]'
	touch $@
