PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FOLDERS := kernels engine eval bench

.PHONY: demo test test-install sanitize lint typecheck

demo: $(VENV)/.built
	$(BIN)/python -m eval demo

test: $(VENV)/.dev $(VENV)/.built
	$(BIN)/python -m pytest

test-install: $(VENV)/.dev $(VENV)/.built
	$(BIN)/python -m pytest -m install tests/test_install.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy and import-linter read the folders as the package that they are installed as.
typecheck: $(VENV)/.dev
	mkdir -p build/typed/kshot
	ln -sf $(abspath $(FOLDERS) $(wildcard kshot/*.py)) build/typed/kshot/
	cd build/typed && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml -p kshot
	cd build/typed && $(abspath $(BIN))/lint-imports --no-cache --no-logo $(CURDIR)/pyproject.toml

# The C++ kernels' tests, on a separate build under AddressSanitizer and UBSan. They make GCC 12 warn about its own
# intrinsics.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all --param asan-instrumentation-with-call-threshold=0
sanitize: $(VENV)/.dev
	CPPFLAGS="$(SANITIZE) -Wno-maybe-uninitialized" LDFLAGS="$(SANITIZE)" $(BIN)/python setup.py --quiet build \
		--build-lib build/sanitized --build-temp build/sanitized-objects
	cd build/sanitized && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(abspath $(BIN))/python -m pytest -q -c /dev/null --rootdir . --noconftest $(CURDIR)/tests/kernels/test_native.py

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile torch==2.16.0
	touch $@

$(VENV)/.built: $(VENV)/.torch pyproject.toml setup.py $(wildcard csrc/*)
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.torch pyproject.toml
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@ $(VENV)/.built
