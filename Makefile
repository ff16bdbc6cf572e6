PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench soak

demo: $(VENV)/.has-demo
	$(BIN)/python examples/digits/demo.py

test: $(VENV)/.has-test
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	@$(BIN)/python benchmarks/all.py $(if $(TRACES),--traces $(TRACES)) $(ARGS)

soak: $(VENV)/.has-test $(VENV)/.has-torch
	cd tests && $(abspath $(BIN))/python -m soak $(ARGS)

$(VENV)/.has-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@
