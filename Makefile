PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/.has-demo
	$(BIN)/python examples/digits/demo.py

test: $(VENV)/.has-test
	$(BIN)/pytest -n 3 $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/one_machine.py
	$(BIN)/python benchmarks/many_machines.py
	$(BIN)/python benchmarks/allocation.py
	$(BIN)/python benchmarks/checkpoints.py
	$(BIN)/python benchmarks/mig.py
	$(BIN)/python benchmarks/device_plugin.py
	$(BIN)/python benchmarks/long_queue.py
	$(if $(TRACES),$(BIN)/python benchmarks/packing.py $(TRACES))

$(VENV)/.has-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@
