PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# An installed Hirsel has its bytecode. Where Python is told to write none, every process would compile it anew.
COMPILE := $(BIN)/python -m compileall -q src

.PHONY: demo quick test lint bench soak

demo: $(VENV)/.has-demo
	$(BIN)/python examples/digits/demo.py

quick: $(VENV)/.has-test
	@$(COMPILE)
	HIRSEL_TEST_SEQUENCES=20 $(BIN)/pytest -q -n 2 --dist worksteal -m "not rig" $(ARGS)

test: $(VENV)/.has-test
	@$(COMPILE)
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	@$(COMPILE)
	@$(BIN)/python benchmarks/all.py $(if $(TRACES),--traces $(TRACES)) $(ARGS)

soak: $(VENV)/.has-test $(VENV)/.has-torch
	@$(COMPILE)
	cd tests && $(abspath $(BIN))/python -m soak $(ARGS)

$(VENV)/.has-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@
