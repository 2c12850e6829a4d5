PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
C_SOURCES := $(shell find recorder -name '*.[ch]')

.PHONY: demo test test-gpu lint benchmark

demo: .venv/demo-ready
	$(BIN)/python samples/point_renderer.py
	$(BIN)/nananalyze first-bad point_renderer.h5; test $$? -eq 1

test: .venv/test-ready
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

test-gpu: .venv/test-ready
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'no CUDA device')"
	$(BIN)/pytest -q -m gpu
	$(BIN)/python -m tests.benchmarks.gpu

lint: .venv/test-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/test-ready
	$(BIN)/python -m tests.benchmarks.overhead

.venv/demo-ready: pyproject.toml setup.py $(C_SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q '$(TORCH)' -e .
	touch $@

.venv/test-ready: .venv/demo-ready
	$(BIN)/pip install -q '$(TORCH)' -e '.[dev]'
	touch $@
