# Each target sets up what it needs in .venv. Choose the interpreter with PYTHON=python3.12,
# and pass options on with ARGS, as in `make test ARGS="-k lstm"`.
VENV := .venv
ifeq ($(OS),Windows_NT)  # in a POSIX shell, such as Git Bash
PYTHON ?= python
BIN := $(VENV)/Scripts
PIP := $(BIN)/pip.exe
else
PYTHON ?= python3
BIN := $(VENV)/bin
PIP := $(BIN)/pip
endif
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint docs clean

# Train a character LSTM on Python's own language reference, and print what it writes.
demo: $(VENV)/.installed
	$(BIN)/tape train --out demo.safetensors --force $(ARGS)

# ARGS="-m slow" runs the tests that this leaves out, and ARGS="-m ''" runs all.
test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m "not slow" $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The manual as a web site. Any warning, such as of a broken link, is an error.
docs: $(VENV)/.installed-docs
	rm -rf build/manual
	$(BIN)/python -m sphinx --quiet --fail-on-warning --conf-dir docs --doctree-dir build/manual/.cache/doctrees . build/manual $(ARGS)
	@echo "Open build/manual/index.html"

clean:
	rm -rf $(VENV) build dist *.egg-info demo.safetensors

# pip comes last in a new environment, so one that was left half made is made again.
$(PIP):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "tape needs Python 3.10 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(PIP)
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-test: pyproject.toml | $(PIP)
	$(INSTALL) --editable '.[test]'
	@touch $@ $(VENV)/.installed

$(VENV)/.installed-dev: pyproject.toml | $(PIP)
	$(INSTALL) --editable '.[test,dev]'
	@touch $@ $(VENV)/.installed-test $(VENV)/.installed

$(VENV)/.installed-docs: pyproject.toml | $(PIP)
	$(INSTALL) --editable '.[docs]'
	@touch $@ $(VENV)/.installed
