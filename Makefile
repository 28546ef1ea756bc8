PYTHON ?= python3
BIN := .venv/bin
KERNELS := $(wildcard backends/local/kernels/csrc/*)

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test lint constraints

demo: .venv/installed
	$(BIN)/continuum demo

test: .venv/installed-dev
	$(BIN)/pytest $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what is installed in .venv now. Run it after an upgrade has passed the tests.
constraints:
	{ echo "# The tested versions; see 'make constraints'."; \
	  $(BIN)/pip freeze --all --exclude-editable | sed 's/+cpu$$//'; } > constraints.txt

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml setup.py constraints.txt $(KERNELS) | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: pyproject.toml setup.py constraints.txt $(KERNELS) | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch .venv/installed $@
