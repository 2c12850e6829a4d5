PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
C_SOURCES := $(shell find recorder -name '*.[ch]')

# The Python that the GPU node has, for `make wheels`.
NODE_PYTHON ?= 3.12
NODE_MACHINE ?= x86_64

.PHONY: demo test test-frameworks test-gpu wheels lint benchmark

demo: .venv/demo-ready
	$(BIN)/python samples/point_renderer.py
	$(BIN)/nananalyze first-bad point_renderer.h5; test $$? -eq 1

# Dozens of tests start Python, which with PYTHONDONTWRITEBYTECODE would compile the packages each time.
test: .venv/test-ready
	$(BIN)/python -m compileall -q recorder analyzer nananalyze
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile
	$(BIN)/pytest -q -n auto --maxprocesses 4 tests/devices

test-frameworks: .venv/test-ready
	$(BIN)/pip install -q '$(TORCH)' -e '.[frameworks]'
	$(BIN)/pytest -q tests/frameworks

# Where there is a network. It fetches all but torch, which the node has.
wheels:
	rm -rf wheels
	$(PYTHON) -m pip download -q -d wheels --only-binary=:all: --python-version $(NODE_PYTHON) \
		$(foreach tag,2014 _2_24 _2_27 _2_28,--platform manylinux$(tag)_$(NODE_MACHINE)) -r tests/devices/requirements.txt

test-gpu:
	$(PYTHON) -m tests.devices.on_a_node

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
