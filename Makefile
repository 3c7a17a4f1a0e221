# Every target sets up what it needs in $(VENV). Choose another Python with PYTHON=python3.12.
PYTHON ?= python3
VENV ?= .venv
MARKS ?= not slow
BIN := $(VENV)/bin
# Packages are installed uncompiled, so let Python keep the bytecode of those that it uses.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint bench gpu-check clean

demo: $(VENV)/has-demo
	$(BIN)/python -m benchmarks.demo

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder \
		-m "$(MARKS)" $(ARGS)

test-all: MARKS =
test-all: test

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# Uses the packages that $(PYTHON) already has, so that it needs no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

clean:
	rm -rf $(VENV) build

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
