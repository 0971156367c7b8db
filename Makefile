# Each target sets up .venv if it has to. ARGS goes to `plait train` or to pytest.
PYTHON ?= python3
EMULATORS ?= .venv/emulators
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt --editable

.PHONY: train test test-peers test-platforms lint format

train: .venv/has-plait
	$(BIN)/plait train austen $(ARGS)

test: lint
	$(BIN)/pytest $(ARGS)

test-peers: .venv/has-peers
	$(BIN)/pytest --peers $(ARGS)

test-platforms: .venv/has-test
	tests/platforms/install.sh $(EMULATORS)
	PLAIT_EMULATORS=$(EMULATORS) $(BIN)/pytest tests/platforms/test_wheels.py tests/platforms/test_emulated.py $(ARGS)

lint: .venv/has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: .venv/has-test
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "plait needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/has-plait: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[$*]'
	@touch $@ .venv/has-plait
