PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FOLDERS := kernels engine eval bench

.PHONY: demo test lint typecheck

demo: $(VENV)/.built
	$(BIN)/python -m eval demo

test: $(VENV)/.dev $(VENV)/.built
	$(BIN)/python -m pytest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy reads the folders as the package that they are installed as.
typecheck: $(VENV)/.dev
	mkdir -p build/typed/kshot
	ln -sf $(abspath $(FOLDERS) $(wildcard kshot/*.py)) build/typed/kshot/
	cd build/typed && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml -p kshot

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

$(VENV)/.built: $(VENV)/.torch pyproject.toml setup.py $(wildcard csrc/*)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.torch pyproject.toml
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.built
